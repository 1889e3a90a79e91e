"""Draws random valid specs from the whole language."""

import numpy as np

from stepmark.suite.errors import InputError
from stepmark.suite.loading.specs import build_spec
from stepmark.suite.spec.layers import ACTIVATIONS
from stepmark.suite.spec.weights import INITIALISERS

SMOOTH = ("tanh", "sigmoid", "gelu", "silu", "softplus", "sin")


class Drawer:
    def __init__(self, seed, folder):
        self.random, self.folder, self.seed = np.random.default_rng(seed), folder, seed

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pair(self, low, high):
        return self.pick(self.between(low, high), [self.between(low, high), self.between(low, high)])

    def activation(self):
        kind = self.pick(*ACTIVATIONS)
        own = {"leaky_relu": {"slope": self.pick(0.01, 0.2)}, "elu": {"alpha": self.pick(1.0, 0.5)}}
        return {"type": kind} | own.get(kind, {})

    def shape_keeping(self):
        return self.pick(
            self.activation(),
            self.activation(),
            {"type": "batch_norm", "momentum": self.pick(0.1, 0.3), "eps": self.pick(1e-5, 1e-3)},
            {"type": "layer_norm"},
            {"type": "dropout", "p": self.pick(0.1, 0.5)},
        )

    def dense_layers(self, outputs, between):
        layers = []
        for _ in range(self.between(0, 2)):
            width = self.between(3, 12)
            layers += [{"type": "linear", "out": width, "bias": self.pick(True, True, False)}, between()]
            inner = [{"type": "linear", "out": width}, between()]
            layers += self.pick([], [between()], [{"type": "residual", "layers": inner}])
        return [*layers, {"type": "linear", "out": outputs}]

    def image_layers(self, channels):
        layers = []
        for _ in range(self.between(1, 2)):
            groups = self.pick(1, 1, channels)
            channels = groups * self.between(1, 3)
            window = {"kernel": self.pair(1, 3), "stride": self.pair(1, 2), "padding": self.pair(0, 2)}
            own = {"dilation": self.pair(1, 2), "groups": groups, "bias": self.pick(True, False)}
            layers += [{"type": "conv2d", "out": channels} | window | own, self.shape_keeping()]
            pool = {"type": self.pick("max_pool2d", "avg_pool2d"), "kernel": self.pair(2, 3)}
            pool |= self.pick({}, {"stride": self.pair(1, 2), "padding": self.pair(0, 1)})
            inner = [{"type": "conv2d", "out": channels, "kernel": 3, "padding": 1}, self.shape_keeping()]
            layers += self.pick([], [pool], [pool], [{"type": "residual", "layers": inner}])
        return layers + self.pick([], [{"type": "global_avg_pool2d"}]) + [{"type": "flatten"}]

    def stage(self, batches):
        adam = {"betas": self.pick([0.9, 0.999], [0.8, 0.9]), "eps": self.pick(1e-8, 1e-4)}
        optimizer = self.pick(
            {"optimizer": "sgd"},
            {"optimizer": "sgd", "momentum": 0.9, "nesterov": self.pick(True, False)},
            {"optimizer": "adam"} | adam,
            {"optimizer": "adamw"} | adam,
        )
        schedule = self.pick(
            {},
            {"schedule": "step", "step_size": 3, "gamma": 0.5},
            {"schedule": "exponential", "gamma": 0.9},
            {"schedule": "cosine"},
        )
        batch = self.pick({}, {"batch": self.between(8, 20)}) if batches else {}
        return optimizer | schedule | batch | {"lr": 3e-3, "weight_decay": self.pick(0, 0.05), "steps": 12}

    def supervised(self, images):
        shape = (
            (self.between(1, 3), self.between(6, 10), self.between(6, 10))
            if images
            else (self.between(1, 5),)
        )
        loss, outputs = self.pick("mse", "mae", "cross_entropy"), self.between(2, 4)
        y = np.arange(60) % outputs if loss == "cross_entropy" else self.random.normal(3, 2, (60, outputs))
        file = self.folder / f"{self.seed}.npz"
        np.savez(file, x=self.random.normal(0.5, 1, (60, *shape)), y=y)
        layers = (self.image_layers(shape[0]) if images else []) + self.dense_layers(
            outputs, self.shape_keeping
        )
        data = {"file": str(file), "standardize": self.pick(True, False)}
        return {"loss": loss, "model": {"layers": layers}, "data": data}

    def equation(self):
        variables, unknowns = "xyzt"[: self.between(1, 4)], "uv"[: self.between(1, 2)]

        def derivative(highest):
            return f"{self.pick(*unknowns)}_" + "".join(
                self.pick(*variables) for _ in range(self.between(1, highest))
            )

        def term():
            function = self.pick("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "log", "sqrt", "abs")
            x, u = self.pick(*variables), self.pick(*unknowns)
            return self.pick(
                f"{function}(0.3 + {x} / 2) * {derivative(2)}",
                f"diff({function}(0.7 + sin({u}) / 3), {x})",
                f"diff({u} / (2 + {x}**2), {x}, {self.pick(*variables)})",
                f"{u}**3 + (1 + {x})**1.5 - 2**{u}",
            )

        condition = {"residual": self.pick("u - 1", f"u + 2 * {derivative(1)}"), "points": 6, "weight": 2}
        condition |= self.pick({"at": {"x": 0}}, {"at": [{"x": 0}, {"x": 1}]}, {"periodic": "x"})
        table = {
            "domain": {name: [0, 1] for name in variables},
            "unknowns": list(unknowns),
            "residuals": [f"{name} + 0.1 * {derivative(4)} - {term()}" for name in unknowns],
            "points": 16,
            "transform": self.pick({}, {"u": "1 + x * (1 - x) * u"}),
            "conditions": self.pick([], [condition], [condition]),
        }
        layers = self.dense_layers(len(unknowns), lambda: {"type": self.pick(*SMOOTH, *SMOOTH, "layer_norm")})
        return {"model": {"layers": layers}, "equation": table}

    def tables(self):
        kind = self.seed % 3
        tables = self.equation() if kind == 2 else self.supervised(images=kind == 1)
        initialisers = [name for name in INITIALISERS if name != "zeros"]
        tables["model"] |= {
            "init": self.pick(*initialisers, {"normal": 0.3}),
            "bias_init": self.pick("default", {"uniform": [-0.2, 0.2]}),
        }
        tables["train"] = [self.stage(batches=kind != 2)]
        return tables


def random_spec(seed, folder):
    """Seeds take turns at tables, images and equations. A draw whose shapes don't fit is drawn again."""
    drawer = Drawer(seed, folder)
    for _ in range(100):
        try:
            return build_spec(f"random-{seed}", drawer.tables())
        except InputError as error:
            refusal = error
    raise refusal
