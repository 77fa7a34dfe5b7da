<annotations>
  <image id="0" name="a.jpg" width="200" height="100">
    <box label="person" source="manual" xtl="20" ytl="10" xbr="60" ybr="50"/>
    <box label="car" source="manual" xtl="100" ytl="40" xbr="180" ybr="90"/>
  </image>
  <image id="1" name="b.jpg" width="200" height="100">
    <box label="person" source="manual" xtl="50" ytl="25" xbr="70" ybr="75"/>
  </image>
  <image id="2" name="c.jpg" width="200" height="100">
  </image>
</annotations>
