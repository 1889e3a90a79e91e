"""Computes the reference solution of pinn-burgers: python tools/burgers_reference.py"""

from pathlib import Path

import numpy as np

VISCOSITY = 0.01 / np.pi


def cole_hopf(x: np.ndarray, t: np.ndarray, nodes: int = 100) -> np.ndarray:
    """u[x, t] for u(x, 0) = -sin(pi x), by Gauss–Hermite quadrature of the Cole–Hopf integrals."""
    z, weights = np.polynomial.hermite.hermgauss(nodes)
    source = np.pi * (x[:, None, None] - 2 * np.sqrt(VISCOSITY * t)[None, :, None] * z)
    kernel = weights * np.exp(-np.cos(source) / (2 * np.pi * VISCOSITY))
    return -(np.sin(source) * kernel).sum(-1) / kernel.sum(-1)


if __name__ == "__main__":
    x, t = np.linspace(-1, 1, 256), np.linspace(0, 0.99, 100)
    np.savez_compressed(Path(__file__).parents[1] / "suite/models/burgers.npz", x=x, t=t, u=cole_hopf(x, t))
