"""The declaration of the CLEVR world."""

from redcube.worlds.clevr import examples, renderer
from redcube.worlds.clevr.schema import SCHEMA
from redcube.worlds.clevr.task import TASKS, ClevrTask
from redcube.worlds.spec import ExampleSource, WorldSpec

SPEC = WorldSpec(
    name=ClevrTask.WORLD,
    title="CLEVR",
    object_nouns=frozenset(SCHEMA.attributes["shape"]),
    source=ExampleSource(
        tasks=list(TASKS.values()),
        sample_example=examples.sample_example,
        render_scene=renderer.draw,
        validate_capacity=examples.validate_capacity,
        image_size=(144, 96),
        filename_template="CLEVR_{split}_{index:06d}.png",
        stream_sample_count=4_000,  # also enough to train a detector
        task_file_examples={"objects": "[3, 6]", "families": "[84, 85]", "one_word": "true"},
    ),
)
