"""The tools around a run: plan, bench, doctor, sweep, report and the demo."""
