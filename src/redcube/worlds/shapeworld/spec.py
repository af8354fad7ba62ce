"""The declaration of the ShapeWorld world."""

from redcube.logic import Program
from redcube.worlds.shapeworld import examples, renderer
from redcube.worlds.shapeworld.schema import SCHEMA, WORLD
from redcube.worlds.shapeworld.task import TASKS
from redcube.worlds.spec import MAX_DIFFICULTY, ExampleSource, WorldSpec

DIFFICULTY_BY_CAPTION_TYPE = {"exist": 0, "logical": 1, "quantifier": 1}


def get_caption_difficulty(program: Program) -> int:
    """Return 0 for naming an object, 1 for counting or connectives, and 2 for comparisons."""
    return DIFFICULTY_BY_CAPTION_TYPE.get(program.question_type or "", MAX_DIFFICULTY)


SPEC = WorldSpec(
    name=WORLD,
    title="ShapeWorld",
    object_nouns=frozenset(SCHEMA.attributes["shape"]),
    preset_family="captions",
    # As published. Scenes are cheap to generate, and mirroring would miss some of its words.
    default_views=(),
    get_difficulty=get_caption_difficulty,
    source=ExampleSource(
        tasks=list(TASKS.values()),
        sample_example=examples.sample_example,
        render_scene=renderer.render_scene,
        validate_capacity=examples.validate_capacity,
        image_size=(64, 64),
        splits=("train", "val", "test"),
        filename_template="world-{index}.png",
        requires_square_images=True,
        task_file_examples={
            "counts": "[3, 4]",
            "held_out_counts": "[5]",
            "overlap": "0.25",
            "negation": "0.25",
            "contrast": "true",
            "as_published": "true",
            "relations": '["left", "right"]',
            "words": '["there", "is", "a", "red", "square"]',
        },
    ),
)
