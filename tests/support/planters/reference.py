"""Runs in a worker, in place of the float64 reference. REFERENCE_FAULT="FUNCTION HOW" says what fails."""

import os
import signal
from importlib import import_module

from stepmark.suite.errors import InputError, NotInstalled, Unsupported

ERRORS = {"raises": RuntimeError, "misreads": InputError, "refuses": Unsupported, "lacks": NotInstalled}


def __getattr__(function):
    broken, how = os.environ["REFERENCE_FAULT"].split()
    if function != broken:
        return getattr(import_module("stepmark.backends.reference.trajectory"), function)

    def fail(*arguments):
        if how == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ERRORS[how]("planted in the reference")

    return fail
