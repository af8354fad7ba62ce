"""Argument parsing. Each command's fields are the arguments of the function of the same name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import FlagConversionOff, Positional, arg

Data = Annotated[Path, arg(metavar="DATA", help="A directory from `generate` or `import`.")]
Run = Annotated[Path, arg(metavar="RUN", help="A directory from `train` or `adapt`.")]
Out = Annotated[Path, arg(metavar="DIR", help="A new or empty directory.")]
Split = Annotated[str, arg(metavar="NAME", help="The split of DATA.")]
Seed = Annotated[int, arg(help="Fixes every random choice.")]
Device = Annotated[str, arg(metavar="NAME", help="cpu, cuda, cuda:1, mps; auto takes the best.")]
Steps = Annotated[int | None, arg(metavar="INT", help="By default, chosen to suit the data.")]
Rate = Annotated[float | None, arg(metavar="FLOAT", help="The learning rate, if not the default.")]
BatchSize = Annotated[int | None, arg(metavar="INT", help="Images in a batch, if not the default.")]
Optimizer = Annotated[str | None, arg(metavar="NAME", help="muon, adam or adamw.")]
WeightDecay = Annotated[float | None, arg(metavar="FLOAT", help="If not the default.")]
Config = Annotated[
    list[str] | None,
    arg(metavar="FILE.toml|KEY=VALUE ...", help="Any hyperparameter, as in max_grad_norm=1."),
]
Resume = Annotated[bool, arg(help="Resume from the last checkpoint in --out, if there is one.")]
Pool = Annotated[str, arg(metavar="PATH", help="A directory of images, or DATA:split.")]
Encoder = Annotated[
    str | None,
    arg(
        metavar="NAME",
        help="A pre-trained ResNet as the image encoder, such as microsoft/resnet-50.",
    ),
]
Ray = Annotated[
    str | None, arg(metavar="ADDRESS", help="Work on the Ray cluster at HOST:PORT, or auto.")
]
Details = Annotated[
    Path | None,
    arg(metavar="FILE", help="Write one row per question: .jsonl, .json, .csv or .tsv."),
]
Finetune = Annotated[bool, arg(help="Let `train` change the encoder's weights too.")]
Views = Annotated[
    tuple[str, ...] | None,
    arg(metavar="[NAME ...]", help="shift, mirror, recolor, flatten. Default: those that suit."),
]


@dataclass(frozen=True, kw_only=True)
class Command:
    json: bool = False
    """Print the result as one JSON object."""


@dataclass(frozen=True, kw_only=True)
class Demo(Command):
    """Generate, train, adapt, evaluate and report, in a few minutes."""

    out: Out = Path("out/demo")
    seed: Seed = 0
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class Generate(Command):
    """Make images and questions. Repeat a stopped command to finish it."""

    task: Positional[Annotated[str, arg(metavar="TASK")]]
    """clevr-ref, clevr-onehop, clevr-cogent, clevr-full; shapeworld- and one of single-shape,
    existential, logical, numbers, quantifiers, simple-spatial, relational, relational-negation,
    implicit-relational, superlatives; or a TOML file of your own."""
    out: Out
    images: Annotated[int | None, arg(metavar="INT")] = None
    """Training images; the other splits follow in proportion. By default, the published size."""
    bias: float = 0.0
    """The fraction of training objects that follow condition B."""
    size: Annotated[str | None, arg(metavar="WxH")] = None
    """The image size. By default, 144x96 for CLEVR and 64x64 for ShapeWorld."""
    seed: Seed = 0
    shard: Annotated[str, arg(metavar="K/N")] = "1/1"
    """Make only the K-th of N slices of each split, counting from 1."""
    workers: Annotated[int | None, arg(metavar="INT")] = None
    """Processes. By default, one per core."""
    ray: Ray = None


@dataclass(frozen=True, kw_only=True)
class Import(Command):
    """Read CLEVR, ShapeWorld, VQA v2, GQA, LLaVA, Parquet, or your own images with a table."""

    path: Positional[Path]
    """The directory, archive, Parquet file or table."""
    out: Out
    size: Annotated[str | None, arg(metavar="WxH")] = None
    """The size to store images at. By default, about 144x96; ShapeWorld's keep theirs."""
    columns: Annotated[list[str] | None, arg(metavar="ROLE=NAME ...")] = None
    """Name a table's columns. Roles: image, question, answer, options, id, split, program."""


@dataclass(frozen=True, kw_only=True)
class Export(Command):
    """Write data in a format that other tools read."""

    data: Positional[Data]
    format: Literal["clevr", "parquet", "h5"]
    """The CLEVR release's layout, Hugging Face Parquet, or the files of FiLM's code."""
    out: Out


@dataclass(frozen=True, kw_only=True)
class Check(Command):
    """Run every stored program on its scene, and compare with the stored answer."""

    data: Positional[Data]
    rules: Literal["corrected", "paper", "examples"] = "corrected"
    """For ShapeWorld: redcube's own, or those under which the original's data was labeled."""


@dataclass(frozen=True, kw_only=True)
class Render(Command):
    """Draw the scenes of a CLEVR scenes file as PNG files."""

    scenes: Positional[Annotated[Path, arg(metavar="SCENES.json")]]
    """In the release's or the generator's spelling."""
    out: Annotated[Path, arg(metavar="DIR")]
    """The directory for the images."""
    size: Annotated[str, arg(metavar="WxH")] = "480x320"
    """The image size."""


@dataclass(frozen=True, kw_only=True)
class Train(Command):
    """Train a model on labeled data: a directory, a task to stream, a mix or a curriculum."""

    data: Positional[Annotated[tuple[str, ...], arg(metavar="DATA ...")]]
    """`A B=3` mixes 1 to 3. `A then=2 B` continues with B for twice as long. A pattern such as
    'shapeworld-*' stands for the tasks that it matches."""
    out: Out
    model: Annotated[str | None, arg(metavar="NAME")] = None
    """film (the default), cnn-lstm, cnn-lstm-sa, blind; tbd, nscl (CLEVR); graph (ShapeWorld)."""
    size: Annotated[str | None, arg(metavar="NAME")] = None
    """compact (the default, made for a CPU) or paper."""
    programs: Annotated[str | None, arg(metavar="NAME")] = None
    """How tbd and nscl read questions: parser or learned. By default, the parser if it can."""
    encoder: Encoder = None
    finetune: Finetune = False
    steps: Steps = None
    rate: Rate = None
    batch_size: BatchSize = None
    optimizer: Optimizer = None
    weight_decay: WeightDecay = None
    config: Config = None
    views: Views = None
    init: Annotated[Path | None, arg(metavar="RUN")] = None
    """Start from this run's weights."""
    resume: Resume = False
    seed: Seed = 0
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class Pretrain(Command):
    """Train a model's image layers on unlabeled images, for `train --init`."""

    data: Positional[Data]
    unlabeled: Pool
    out: Out
    method: Annotated[str, arg(metavar="NAME")] = "vae"
    """vae or simclr."""
    model: Annotated[str, arg(metavar="NAME")] = "film"
    """film, tbd or nscl."""
    size: Annotated[str, arg(metavar="NAME")] = "compact"
    """compact or paper."""
    encoder: Encoder = None
    finetune: Finetune = False
    steps: Steps = None
    resume: Resume = False
    seed: Seed = 0
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class Gan(Command):
    """Train a StyleGAN2 on unlabeled images, for `adapt --gan`."""

    unlabeled: Positional[Pool]
    out: Out
    image_size: Annotated[str, arg(metavar="WxH")] = "144x96"
    """The image size of the labeled data."""
    size: Annotated[str, arg(metavar="NAME")] = "compact"
    """compact (made for a CPU) or paper."""
    steps: Annotated[int | None, arg(metavar="INT")] = None
    """By default, chosen to suit the size."""
    resume: Resume = False
    seed: Seed = 0
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class Adapt(Command):
    """Adapt a trained model to unlabeled images."""

    run: Positional[Run]
    unlabeled: Pool
    out: Out
    method: Annotated[str, arg(metavar="NAME")] = "crosscheck"
    """crosscheck, disco, disco-unfiltered, fixmatch, tent, control, batchnorm, or a plugin's."""
    proposals: Literal["direct", "gan"] = "direct"
    """Train on the unlabeled images, or on samples of a GAN that is trained on them."""
    gan: Annotated[Path | None, arg(metavar="DIR")] = None
    """The directory in which that GAN is stored or reused. By default, inside --out."""
    labeled: Annotated[Path | None, arg(metavar="DATA")] = None
    """The labeled data. By default, the data that RUN was trained on."""
    views: Views = None
    steps: Steps = None
    rate: Rate = None
    batch_size: BatchSize = None
    optimizer: Optimizer = None
    weight_decay: WeightDecay = None
    config: Config = None
    percentile: float = 30
    """The percentile of the starting model's entropies: the threshold of DisCo and of coverage."""
    select: Annotated[str | None, arg(metavar="NAME")] = None
    """The checkpoint selection metric: agreement, coverage, val or last. By default, per method."""
    veto: FlagConversionOff[bool] = True
    """Whether to reject checkpoints that overturn the starting model's reliable answers."""
    resume: Resume = False
    seed: Seed = 0
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class SplitCommand(Command):
    run: Positional[Run]
    data: Data
    split: Split = "test"
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class Evaluate(SplitCommand):
    """Measure a run's accuracy, with breakdowns."""

    details: Details = None


@dataclass(frozen=True, kw_only=True)
class Predict(SplitCommand):
    """Write a run's answers and their entropies."""

    out: Annotated[Path, arg(metavar="FILE")]
    """The file to write: .jsonl, .json, .csv or .tsv."""


@dataclass(frozen=True, kw_only=True)
class Ask(Command):
    """Answer one question about one image."""

    run: Positional[Run]
    image: Positional[Annotated[Path, arg(metavar="IMAGE")]]
    """An image file of any size."""
    question: Positional[Annotated[str, arg(metavar="QUESTION")]]
    """In quotes."""
    picture: Annotated[Path | None, arg(metavar="FILE")] = None
    """A new PNG file to draw the steps of tbd or nscl in."""
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class Score(Command):
    """Grade another system's answers, which may be free text."""

    file: Positional[Annotated[Path, arg(metavar="FILE")]]
    """A CSV, TSV, xlsx, Parquet, JSON or JSON Lines file with one reply per row."""
    data: Data
    split: Annotated[str | None, arg(metavar="NAME")] = None
    """The split that FILE answers. By default, the one split that it fits."""
    columns: Annotated[list[str] | None, arg(metavar="ROLE=NAME ...")] = None
    """Name the file's columns. Roles: prediction, id, image, question, truth, split."""
    only_submitted: bool = False
    """Grade only the questions that FILE has. By default, the others count as wrong."""
    details: Details = None


@dataclass(frozen=True, kw_only=True)
class Report(Command):
    """Write one self-contained HTML page about runs or data."""

    sources: Positional[Annotated[tuple[Path, ...], arg(metavar="RUN_OR_DATA ...")]]
    """Runs are shown side by side."""
    out: Annotated[Path | None, arg(metavar="FILE")] = None
    """By default, report.html in the last run's directory."""
    data: Annotated[Path | None, arg(metavar="DATA")] = None
    """What to evaluate the runs on. By default, the data they were trained on."""
    split: Annotated[str | None, arg(metavar="NAME")] = None
    """The split of condition B. By default, unseen or test."""
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class Study(Command):
    """Run a set of experiments, skipping those that are finished, and print their tables."""

    name: Positional[Annotated[str, arg(metavar="NAME")]]
    """crosscheck, disco or shapeworld."""
    profile: Literal["quick", "paper"] = "quick"
    """quick uses the compact models; paper the published sizes, which need a GPU."""
    only: Annotated[tuple[str, ...] | None, arg(metavar="[PATTERN ...]")] = None
    """Run only the cells with such names, as in 'ref-*-base'. With no pattern, run none."""
    encoder: Encoder = None
    out: Annotated[Path, arg(metavar="DIR")] = Path("out/studies")
    """Where data, runs and results are kept."""
    workers: Annotated[int | None, arg(metavar="INT")] = None
    """Experiments at a time. By default, one per core on a CPU."""
    ray: Ray = None
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class Bench(Command):
    """Time generation, training, inference and start-up on this machine."""

    only: Annotated[tuple[str, ...] | None, arg(metavar="PATTERN ...")] = None
    """Time only the rows with such names, as in 'train *'."""
    device: Device = "auto"


COMMANDS: dict[str, type[Command]] = {
    command.__name__.lower(): command
    for command in (
        Demo,
        Generate,
        Import,
        Export,
        Check,
        Render,
        Train,
        Pretrain,
        Gan,
        Adapt,
        Evaluate,
        Predict,
        Ask,
        Score,
        Report,
        Study,
        Bench,
    )
}
