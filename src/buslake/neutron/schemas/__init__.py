"""The FlatBuffers schemas of neutron messages, decoded into rows."""
