"""Lets tox environments share one installation, which takes minutes and several gigabytes."""

from tox.plugin import impl
from tox.tox_env.python.virtual_env.runner import VirtualEnvRunner
from tox.tox_env.register import ToxEnvRegister


class SharedRunner(VirtualEnvRunner):
    @staticmethod
    def id() -> str:
        return "shared"

    def _setup_env(self) -> None:
        # tox rebuilds a folder that was last used under another name, so the name is recorded first.
        with self.cache.compare({"name": self.conf.name, "type": type(self).__name__}, "ToxEnv"):
            pass
        super()._setup_env()


@impl
def tox_register_tox_env(register: ToxEnvRegister) -> None:
    register.add_run_env(SharedRunner)
