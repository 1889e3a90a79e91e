"""What is measured of a model besides its step time: parity, exports, inference and plots."""
