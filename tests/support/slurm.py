"""Stand-ins for SLURM's commands, for sites that the real test cluster cannot imitate."""

import os
import re
import shlex


def directives(script):
    """A script's sbatch options by name. One with no value has an empty string."""
    return dict(re.findall(r"^#SBATCH --([a-z-]+)=?(.*)", script, re.MULTILINE))


class StandInSlurm:
    """At first sbatch accepts every script, and the other commands fail."""

    def __init__(self, folder, monkeypatch):
        self._folder = folder / "bin"
        self._folder.mkdir()
        monkeypatch.setenv("PATH", f"{self._folder}:{os.environ['PATH']}")
        for name in [name for name in os.environ if name.startswith("SBATCH_")]:
            monkeypatch.delenv(name)
        self.install(scontrol="exit 1", sacct="exit 1", srun="exit 1")
        self.refuse("^never$", "")

    def install(self, **bodies):
        for name, body in bodies.items():
            (self._folder / name).write_text(f"#!/bin/bash\n{body}\n")
            (self._folder / name).chmod(0o755)

    def refuse(self, pattern, reason):
        """Make sbatch refuse a script that has a directive with this regular expression."""
        self.install(
            sbatch=f"""
            script=$(cat "${{2:--}}")
            if grep '^#SBATCH' <<<"$script" | grep -qE -e {shlex.quote(pattern)}; then
                echo "sbatch: error: {reason}" >&2
                exit 1
            fi
            [[ $1 == --test-only ]] || {{ echo "$script" >"$0.submitted"; echo 42; }}
            """
        )

    def describe(self, config, partitions, nodes):
        """Make scontrol show these lines."""
        for kind, lines in {"config": config, "partition": partitions, "node": nodes}.items():
            (self._folder / f"scontrol.{kind}").write_text("\n".join(lines))
        self.install(scontrol='cat "$0.${@: -1}"')

    @property
    def submitted(self):
        """The last script that sbatch accepted."""
        return (self._folder / "sbatch.submitted").read_text()
