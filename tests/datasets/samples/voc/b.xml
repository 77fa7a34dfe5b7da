<annotation>
  <filename>b.jpg</filename>
  <size><width>200</width><height>100</height></size>
  <object>
    <name>person</name><difficult>0</difficult>
    <bndbox><xmin>50</xmin><ymin>25</ymin><xmax>70</xmax><ymax>75</ymax></bndbox>
  </object>
</annotation>
