"""The toy backend, claiming to have a GPU."""

from dataclasses import replace

import toy_backend

BACKEND = replace(toy_backend.BACKEND, runtime="card_backend:Card")


class Card(toy_backend.Toy):
    def __init__(self, setup):
        super().__init__(replace(setup, device="cpu"))
        self.device_name = "Toy card" if setup.device == "gpu" else None
