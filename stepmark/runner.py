"""The main job: every spec, seed, backend, mode and device, here or on a cluster."""

from collections.abc import Sequence
from pathlib import Path

from stepmark.runs import folders, selection
from stepmark.runs.local import jobs, run_here
from stepmark.runs.progress import Listener, Silent
from stepmark.runs.results_writer import ResultsWriter
from stepmark.settings.options import Options
from stepmark.suite.errors import InputError
from stepmark.suite.records.results import Results
from stepmark.suite.spec import Spec
from stepmark.suite.storage.results_file import read_results


def run_into(folder: Path, specs: Sequence[Spec], options: Options, listener: Listener) -> Results:
    work = jobs(specs, options)
    writer = ResultsWriter(folder, [spec for spec, _ in work], options)
    try:
        if options.cluster is not None:
            from stepmark.cluster.dispatcher import run_there  # Dask is optional

            run_there(work, options, folder, writer, listener)
        else:
            run_here(work, options, folder, writer.earlier, writer.keep, listener)
    except InputError:
        # A refusal must not leave an empty run in the way of the corrected command.
        if not writer.results.cells:
            (folder / folders.RESULTS).unlink()
        raise
    return writer.complete()


def run_and_report(folder: Path, specs: Sequence[Spec], options: Options, listener: Listener) -> Results:
    """A run that is interrupted reports what it has."""

    def report(results: Results) -> None:
        from stepmark.reports.render.write import write_reports

        listener.working("writing the report")
        write_reports([(folder.name, results)], folder)

    try:
        results = run_into(folder, specs, options, listener)
    except KeyboardInterrupt:
        if (folder / folders.RESULTS).exists() and (stored := read_results(folder)).cells:
            report(stored)
        raise
    report(results)
    return results


def run(specs: Sequence[Spec], options: Options, listener: Listener | None = None) -> Results:
    selection.asked_slots(options)
    with folders.claimed(options.out, options.resume) as folder:
        return run_into(folder, specs, options, listener or Silent())
