import stepmark

spec = stepmark.build_spec("sine", {
    "loss": "mse",
    "model": {"mlp": [1, 32, 1], "activation": "tanh"},
    "data": {"inputs": {"x": {"uniform": [-3, 3]}}, "outputs": {"y": "sin(x)"}, "samples": 512},
    "train": [{"optimizer": "adam", "lr": 0.01, "steps": 500}],
})
run = stepmark.run(spec, "linear-line", backend="pytorch", mode="eager")
run.cells[["model", "step_seconds", "mse"]]
run.report  # the path of report.html
