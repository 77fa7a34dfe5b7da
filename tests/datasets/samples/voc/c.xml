<annotation>
  <filename>c.jpg</filename>
  <size><width>200</width><height>100</height></size>
</annotation>
