"""An Optuna search that stops losing trials through streams.

It may be killed at any moment. Run it again in the same directory, and it goes on: the study is
made anew from its seed, and the trials that had ended are replayed from the state directory.
"""

import time

import optuna

import sexton

TRIALS, EPOCHS = 12, 30


def train(rate):
    """Gradient descent on x squared. It yields the loss after each epoch."""
    with open("trained.txt", "a") as log:
        print(rate, file=log)
    x = 1.0
    for _ in range(EPOCHS):
        time.sleep(0.005)
        x -= rate * 2 * x
        yield x * x


def objective(trial):
    rate = trial.suggest_float("rate", 0.001, 1, log=True)
    with pool.options(cache=True).stream(train, rate) as losses:
        for epoch, loss in enumerate(losses):
            trial.report(loss, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned  # which closes the stream, and so ends its job
    return loss


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(
    sampler=optuna.samplers.TPESampler(seed=1, n_startup_trials=4),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
)
with sexton.Pool(state="tuning-state") as pool:
    study.optimize(objective, n_trials=TRIALS)

pruned = sum(trial.state == optuna.trial.TrialState.PRUNED for trial in study.trials)
print(f"{pruned} of {TRIALS} trials were pruned; the best rate is {study.best_params['rate']:.3f}")
