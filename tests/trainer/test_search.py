"""`hyperparameter_search` with Optuna gives each trial the objective that it gets under stock Trainer."""

import pytest
import transformers as hf

from optimum_gaudi import GaudiTrainer

from ..support.models import collate, examples
from .compare import one_process

optuna = pytest.importorskip("optuna")

RATES = [1e-3, 2e-2, 5e-3]


def accuracy(output):
    labels = output.label_ids[:, 1:]
    return {"accuracy": float((output.predictions[:, :-1].argmax(-1) == labels)[labels != -100].mean())}


def search(job, objective=None, metrics=None, stock=False, stock_arguments=False):
    """Returns each trial's objective. Only rank 0 has a study."""
    rows = examples(job.task)
    data = {"train_dataset": rows, "eval_dataset": rows[:11], "data_collator": collate, "compute_metrics": metrics}
    kind = hf.Trainer if stock else GaudiTrainer
    trainer = kind(model_init=lambda: job.model(stock), args=job.arguments(stock or stock_arguments), **data)
    storage = optuna.storages.InMemoryStorage()
    study = optuna.create_study(storage=storage)
    for rate in RATES:
        study.enqueue_trial({"learning_rate": rate})
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0, 1)},
        objective,
        n_trials=len(RATES),
        backend="optuna",
        storage=storage,
        study_name=study.study_name,
        load_if_exists=True,
    )
    return [trial.value for trial in study.trials]


@pytest.mark.host
@pytest.mark.parametrize("settings", [{}, {"metrics": accuracy}, {"objective": len}], ids=["loss", "metrics", "own"])
def test_in_one_process(job, settings):
    expected = one_process(search, job(), **settings)
    assert search(job(), **settings) == pytest.approx(expected, rel=1e-4)


@pytest.mark.host
@pytest.mark.parametrize("stock_arguments", [False, True])
def test_an_objective_gets_the_metrics_that_stock_gives_it(job, stock_arguments):
    names = []

    def objective(metrics):
        names.append(sorted(metrics))
        return metrics["eval_loss"]

    one_process(search, job(), objective)
    search(job(), objective, stock_arguments=stock_arguments)
    assert names == [names[0]] * 2 * len(RATES)


@pytest.mark.slow
@pytest.mark.parametrize("evaluation", [{}, {"eval_strategy": "steps", "eval_steps": 2}], ids=["after", "during"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
def test_on_every_layout(job, on_layout, layout, evaluation):
    run = job(**evaluation)
    expected = one_process(search, run)
    assert len(set(expected)) == len(RATES)
    assert on_layout(layout, search, run)[0] == pytest.approx(expected, rel=1e-4)
