import shutil

import pytest
import torch

from tests import runners
from tests.helpers import assert_same_run, load_checkpoint_tensors
from tests.reference import model as reference_model
from tests.reference.comparison import rename_supernet_tensors
from timm_hdarts import HdartsError, InputError, api
from timm_hdarts.search.derivation import perturbation
from timm_hdarts.search.derivation.perturbation import PerturbationTask
from timm_hdarts.search.space import SearchSpace

SPACE = SearchSpace(("skip_connect", "none", "dil_conv_3x3"), 2)
SETTINGS = {"nodes": 2, "ops": SPACE.candidates, "img_size": 6, "epochs": 1, "channels": 4}
ARGUMENTS = {"method": "perturbation", "limit": 16, "tuning_steps": 1}


def test_decisions_match_reference_algorithm(images, tmp_path, monkeypatch):
    """Without tuning, the plain supernet must reach the same genotype from the same order of decisions."""
    runners.run_command("search", images, tmp_path, SETTINGS | {"sharing": "shared"})
    reference = reference_model.Network(5, 4, 3, candidates=SPACE.candidates, node_count=2)
    checkpoint, slices = torch.load(tmp_path / "checkpoint.pt", weights_only=True), [0, 1, 0, 1, 0]
    checkpoint["modules"] |= {
        f"supernet.{name}": x for name, x in rename_supernet_tensors(reference.state_dict(), SPACE).items()
    }
    mixing = checkpoint["modules"]["alphas.values"].normal_().softmax(-1)
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    decisions, decide = [], PerturbationTask.decide
    monkeypatch.setattr(PerturbationTask, "decide", lambda self, *x: (decisions.append(x), decide(self, *x)))
    monkeypatch.setattr(PerturbationTask, "tune_weights", lambda *_: torch.zeros(2))
    actual = api.derive(tmp_path, **ARGUMENTS)

    @torch.no_grad()
    def score_without(choice, batches):
        weights = mixing.clone()
        weights[choice] = 0
        logits = torch.cat([reference(pixels, mixing=weights[slices]) for pixels, _ in batches])
        labels = torch.cat([labels for _, labels in batches])
        return (logits.argmax(1) == labels).sum().item(), -torch.nn.functional.cross_entropy(logits, labels).item()

    assert [len(edges) for _, edges, *_ in decisions] == [1] * 10 + [3] * 2
    for index, edges, batches, _ in decisions:
        choices = [(index, edge, x) for edge in edges for x in (0, 2) if mixing[index, edge, x] > 0]
        kept = sorted(choices, key=lambda choice: score_without(choice, batches))[: min(2, len(edges))]
        mixing[index, edges.start : edges.stop] = 0
        mixing[tuple(torch.tensor(kept).T)] = 1
    assert actual == SPACE.build_genotype(mixing[slices].nonzero().tolist()) != api.derive(tmp_path)


def test_derivation_resumes_follows_moved_data_and_keeps_budget(images, tmp_path):
    shutil.copytree(images, tmp_path / "data")
    runners.run_command("search", tmp_path / "data", tmp_path / "whole", SETTINGS | {"sharing": "shared"})
    shutil.copytree(tmp_path / "whole", tmp_path / "parts")
    before = (tmp_path / "whole/checkpoint.pt").read_bytes()
    genotype = api.derive(tmp_path / "whole", **ARGUMENTS)
    assert (tmp_path / "whole/checkpoint.pt").read_bytes() == before and str(tmp_path) not in genotype.to_json()
    for _ in range(2):
        with pytest.raises(HdartsError, match="stopped and saved"):
            api.derive(tmp_path / "parts", **ARGUMENTS, options=api.RunOptions(stop_after=0))
    next((tmp_path / "data/train/red").iterdir()).unlink()
    with pytest.raises(InputError, match="does not hold the images"):
        api.derive(tmp_path / "parts", **ARGUMENTS)
    assert api.derive(tmp_path / "parts", **ARGUMENTS, data=images) == genotype
    assert_same_run(tmp_path / "parts/perturbation-16-1", tmp_path / "whole/perturbation-16-1")

    size = api.Budget(max_params=0).compute_complexity(genotype).params
    budget = api.Budget(max_params=size - 1)
    assert budget.compute_complexity(api.derive(tmp_path / "whole", **ARGUMENTS, budget=budget)).params < size


def test_computing_removed_candidates_changes_no_weight(images, tmp_path, monkeypatch):
    runners.run_command("search", images, tmp_path / "1", SETTINGS | {"sharing": "shared"})
    shutil.copytree(tmp_path / "1", tmp_path / "100")
    results = []
    for interval in (1, 100):
        monkeypatch.setattr(perturbation, "_RECOMPILATION_INTERVAL", interval)
        api.derive(tmp_path / str(interval), **ARGUMENTS)
        tensors = load_checkpoint_tensors(tmp_path / f"{interval}/perturbation-16-1")
        results.append([tensors[name] for name in ("alphas.removal_steps", "supernet.stem.0.weight")])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_unsuitable_run_is_refused(images, tmp_path):
    runners.run_command("prune", images, tmp_path / "pruned", SETTINGS)
    for _ in range(4):
        runners.run_command("search", images, tmp_path / "unfinished", SETTINGS | {"epochs": 2}, stop_after=0)
    for name, message in (("pruned", "pruning search"), ("unfinished", "finished search")):
        with pytest.raises(InputError, match=message):
            api.derive(tmp_path / name, **ARGUMENTS)
    (tmp_path / "unfinished/checkpoint.pt").unlink()
    with pytest.raises(InputError, match="no checkpoint"):
        api.derive(tmp_path / "unfinished", **ARGUMENTS)
