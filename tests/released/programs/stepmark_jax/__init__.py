# stepmark_jax/__init__.py. The parent process imports this, so it must not import the framework.
from stepmark.backends.registry import Backend

BACKEND = Backend(runtime="stepmark_jax.runtime:Jax", package="jax", install="pip install jax")
