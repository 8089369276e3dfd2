"""Tables that are computed from decoded ones: custom messages, events and trips."""
