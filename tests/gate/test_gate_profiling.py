"""MindSpore's profiler is read from a file that its documentation does not promise."""

from stepmark.backends.session import Session
from stepmark.gate.pairs.sides import Side
from stepmark.gate.specs.spec_hosts import Selection, SessionHost
from stepmark.settings.options import Options


def test_mindspore_names_its_operators_each_time(tmp_path):
    options = Options(["mindspore"], ["eager"])
    entries = Selection(options).entries(["linear-line"])
    host = SessionHost(entries, options, Side("head", tmp_path), {})
    try:
        session = host.open_session("linear-line/mindspore/eager/cpu")
        for profile in (session.call(Session.profile, 2), session.call(Session.profile, 2)):
            assert any(
                name.startswith(("MatMul", "Dense")) and seconds > 0 for name, seconds in profile.items()
            )
    finally:
        host.close()
