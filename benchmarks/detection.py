"""False triggers and detection delay of on_slowdown, on simulated series and on real runs."""

import argparse
import random
import statistics
import tempfile
import time

from simulation import SERIES, Watched, host_times, slowed


def simulated(seeds):
    print("| series | false captures | caught at 1.3x | median delay | longest delay |")
    print("|---|---|---|---|---|")
    for name, series in SERIES.items():
        steady = (series(random.Random(seed), 100_000) for seed in range(seeds))
        false = sum(len(Watched().feed(host_times(times)).slowdowns) for times in steady)
        delays = []
        for seed in range(10 * seeds):
            first = random.Random(seed).randrange(100, 1500)
            times = slowed(series(random.Random(seed), first + 500), first, 1.3)
            found = Watched().feed(host_times(times)).slowdowns
            delays += [step - first for step in found if step >= first][:1]
        figures = f"{len(delays)}/{10 * seeds} | {statistics.median(delays):.0f} | {max(delays)}"
        print(f"| {name} | {false} in {seeds} x 100,000 | {figures} |", flush=True)


def real_run(steps, slow_from=None):
    """The first steps of the automatic captures of a JAX job whose loader takes 5 ms."""
    import jax
    import jax.numpy as jnp

    import tpuprof_hooks

    step, weights = jax.jit(lambda w: jnp.tanh(w @ w)), jnp.eye(32)
    options = {"on_slowdown": True, "slowdown_cooldown_secs": 0.1, "quiet": True}
    with (
        tempfile.TemporaryDirectory() as logdir,
        tpuprof_hooks.capture(logdir=logdir, **options) as job,
    ):
        for number in job.iterate(range(steps)):
            time.sleep(0.0067 if slow_from and number >= slow_from else 0.005)
            weights = step(weights)
    return [capture.summary.steps[0].number for capture in job.captures]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--real-steps", type=int, default=100_000)
    args = parser.parse_args()
    if args.seeds:
        simulated(args.seeds)
    if args.real_steps:
        print("real, delays at 1.3x:", [[s - 300 for s in real_run(400, 300)] for _ in range(10)])
        print(f"real, captures in {args.real_steps:,} steady steps:", real_run(args.real_steps))


if __name__ == "__main__":
    main()
