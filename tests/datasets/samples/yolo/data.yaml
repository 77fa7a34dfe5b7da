train: images
names:
  0: person
  1: car
