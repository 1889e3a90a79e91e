"""From a spec file to a checked Spec, and from that to a Problem."""
