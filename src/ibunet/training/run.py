"""From a dataset to a model folder."""

from pathlib import Path

from ibunet.datasets.cases import CaseList
from ibunet.datasets.survey import check
from ibunet.errors import IbunetError
from ibunet.inference.model import Model, load
from ibunet.models.folder import require_usable
from ibunet.networks.settings import NetworkSettings, OnOff
from ibunet.planning.expectations import require_suitable_dataset
from ibunet.planning.plan import Plan
from ibunet.progress import OnProgress, quiet
from ibunet.recipes import Recipe, named_recipe
from ibunet.storage import PathLike
from ibunet.training.cache import CACHE
from ibunet.training.course import train_jobs
from ibunet.training.finetuning import Source
from ibunet.training.job import automatic_plan, make_job
from ibunet.training.length import parse_duration
from ibunet.training.team import join
from ibunet.training.unlabelled import read_unlabelled
from ibunet.volumes.selection import Structures
from ibunet.workers.pool import SlurmSettings, Workers


def train(
    dataset: PathLike,
    out: PathLike,
    *,
    cases: CaseList = None,
    structures: Structures = None,
    series: str | None = None,
    backbone: str | None = None,
    ib: bool | OnOff | None = None,
    recipe: str | Recipe = "robust",
    steps: int | None = None,
    time: str | None = None,
    folds: int | None = None,
    unlabelled: PathLike | None = None,
    from_model: PathLike | None = None,
    plan: PathLike | Plan | None = None,
    modality: str | None = None,
    suv_window: float | None = None,
    orientation: str | None = None,
    allow_mismatch: bool = False,
    seed: int = 0,
    device: str = "auto",
    slurm: SlurmSettings = None,
    cache: PathLike | None = None,
    progress: OnProgress = quiet,
) -> Model:
    """Train a model into the folder `out`, or resume the same call's unfinished one.

    Args:
        dataset: A dataset folder, or a CSV table of cases.
        out: A new or empty folder.
        cases: A file of case names, or the names. No other case is read.
        structures: As for `check`.
        series: As for `check`.
        backbone: "nnunet" (default), "unet", "vnet", "attention-unet", "segresnet" or "transunet".
        ib: Whether the network has the on/off block, as by default, or the block's settings.
        recipe: "robust", "paper", or a `Recipe`.
        steps: For each network. The default suits the data and the device.
        time: Instead of `steps`, the time for all networks together, such as "30m".
        folds: Cross-validate by patient in so many folds, which then predict as an ensemble.
        unlabelled: A folder or a table of further scans. A first network labels them, and then
            trains as long again on all scans.
        from_model: A model folder to start from. It decides the network and the grid.
        plan: A plan or its JSON file, instead of the automatic one.
        modality: As for `check`.
        suv_window: Clip PET to an SUV from 0 to this, instead of z-scoring each scan.
        orientation: As for `check`.
        allow_mismatch: Whether to accept cases that contradict each other, `from_model`, `plan` or
            the `unlabelled` scans, as for deliberate work across modalities.
        seed: Of the weights, the patches and the folds.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N". Folds are spread over several that are
            joined by commas, or over "all" cards. Under `torchrun`, all processes train together.
        slurm: Options of `sbatch`, and the most `jobs`, to train in Slurm's jobs and wait for them.
        cache: A folder from which to stream the prepared scans. Without one they stay in
            memory, or, if they do not fit, go to `ibunet-cache` beside `out`.
        progress: Called as the work advances.
    """
    out, (team, device) = Path(out), join(device)
    workers = Workers.of(device, slurm)
    if team.size > 1 and workers.slurm:
        raise IbunetError("Both torchrun and --slurm are used.", "Run torchrun inside a job.")
    recipe = recipe if isinstance(recipe, Recipe) else named_recipe(recipe)
    network = NetworkSettings.given(backbone, ib)
    if steps is not None and time is not None:
        raise IbunetError("Both steps and a time are given.", "Give one of them.")
    if seed < 0 or (steps is not None and steps < 1):
        raise IbunetError("The steps or the seed are too low.", "Use steps ≥ 1 and a seed ≥ 0.")
    if plan is not None and modality is not None:
        raise IbunetError("Both a plan and a modality are given.", "Set the modality in the plan.")
    seconds = None if time is None else parse_duration(time)
    given = plan if plan is None or isinstance(plan, Plan) else Plan.read(plan)
    source = None if from_model is None else Source.open(Path(from_model))
    require_usable(out)

    survey = check(
        dataset,
        cases=cases,
        structures=structures,
        series=series,
        modality=modality,
        orientation=orientation,
        allow_mismatch=allow_mismatch,
        progress=progress,
    )
    survey.require_sound()
    extra = (
        None
        if unlabelled is None
        else read_unlabelled(
            Path(unlabelled),
            survey,
            progress,
            orientation=orientation,
            allow_mismatch=allow_mismatch,
        )
    )
    if given:
        plan_path = None if plan is None or isinstance(plan, Plan) else Path(plan)
        require_suitable_dataset(survey, given, plan_path, allow_mismatch=allow_mismatch)
    job = make_job(
        survey,
        out,
        workers.device,
        plan=(given or automatic_plan(survey, source)).with_suv_window(suv_window),
        network=network,
        recipe=recipe,
        seed=seed,
        steps=steps,
        seconds=seconds,
        folds=folds,
        source=source,
        unlabelled=extra,
        allow_mismatch=allow_mismatch,
        is_plan_automatic=given is None,
    )
    team.share(job.settings.plan.batch_size)  # refuses before anything is written
    if folds is None and len(workers.devices) > 1 and not workers.slurm:
        raise IbunetError(
            "Without folds there is one network, and nothing to spread over several devices.",
            "Give --folds, or start the command by torchrun to share each step between cards.",
        )
    spill, folder = out.resolve().parent / CACHE, Path(cache) if cache else None
    train_jobs([job], workers, progress, cache=folder, spill=spill, team=team)
    return load(out, device="cpu" if workers.slurm else str(workers.device))
