<?xml version="1.0" encoding="UTF-8"?>
<!-- The parts of Mantid's Facilities.xml that `buslake capture` reads. Mantid's own file works too. -->
<facilities>
  <facility name="EXAMPLE">
    <!-- With no topics listed, the standard ones are read: SANS2D_events, SANS2D_runInfo and so on. -->
    <instrument name="SANS2D" shortname="SANS">
      <!-- `default` names the connection to use. Those of other listeners are passed over. -->
      <livedata default="event">
        <connection name="histo" address="127.0.0.1:9092" listener="KafkaHistoListener" />
        <connection name="event" address="127.0.0.1:9092" listener="KafkaEventListener" />
      </livedata>
    </instrument>
    <!-- A type may have several topics. A type with none keeps its standard name. -->
    <instrument name="V20">
      <livedata>
        <connection name="event" address="127.0.0.1:9092" listener="KafkaEventListener" />
        <topic name="V20_front" type="event" />
        <topic name="V20_rear" type="event" />
        <topic name="V20_beam" type="monitor" />
        <topic name="V20_motion" type="sample" />
        <topic name="V20_discs" type="chopper" />
      </livedata>
    </instrument>
  </facility>
</facilities>
