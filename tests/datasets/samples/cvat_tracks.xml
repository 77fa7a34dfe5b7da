<annotations>
  <meta><task>
    <start_frame>0</start_frame><stop_frame>2</stop_frame>
    <original_size><width>200</width><height>100</height></original_size>
  </task></meta>
  <track id="0" label="person">
    <box frame="0" outside="0" xtl="20" ytl="10" xbr="60" ybr="50"/>
    <box frame="1" outside="0" xtl="50" ytl="25" xbr="70" ybr="75"/>
    <box frame="2" outside="1" xtl="50" ytl="25" xbr="70" ybr="75"/>
  </track>
  <track id="1" label="car">
    <box frame="0" outside="0" xtl="100" ytl="40" xbr="180" ybr="90"/>
    <box frame="1" outside="1" xtl="100" ytl="40" xbr="180" ybr="90"/>
  </track>
</annotations>
