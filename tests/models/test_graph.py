import numpy as np
import torch

import redcube
from redcube.data.generate import ExampleGenerator
from redcube.models.graph.model import aggregate_max_messages
from redcube.models.graph.segmentation import find_regions


def test_each_object_yields_one_region_at_its_center():
    generator = ExampleGenerator.from_options("shapeworld-numbers", None, 0, 0)
    examples = [generator.generate_example("test", index) for index in range(40)]
    images = (
        torch.tensor(np.array([example.image for example in examples])).permute(0, 3, 1, 2) / 255
    )
    regions = find_regions(images)
    counts = [len(example.scene.objects) for example in examples]
    assert regions.present.sum(dim=1).tolist() == counts
    for example, properties in zip(examples, regions.properties.split(counts), strict=True):
        centers = torch.tensor(
            [[obj.geometry["x"], obj.geometry["y"]] for obj in example.scene.objects]
        )
        assert torch.cdist(centers, properties[:, 3:5]).amin(dim=1).max() < 0.08
    assert find_regions(torch.zeros(2, 3, 16, 16)).present.tolist() == [[True], [True]]


def test_max_aggregation_matches_reference_loop():
    torch.manual_seed(0)
    messages = torch.randn(3, 4, 5)
    weights = torch.randn(3, 5)
    edges = torch.randn(2, 4, 4, 5)
    image_index = torch.tensor([0, 1, 1])
    present = torch.arange(4) < torch.tensor([[4], [2], [2]])
    aggregated = aggregate_max_messages(messages, weights, edges, present, image_index)
    for question, node in np.ndindex(3, 4):
        candidates = messages[question] + weights[question] * edges[image_index[question], node]
        torch.testing.assert_close(
            aggregated[question, node], candidates[present[question]].amax(dim=0)
        )


def test_graph_model_learns_colors_from_captions_only(tmp_path):
    colors = ["red", "green", "blue"]
    words = ["there", "is", "a", "shape", *colors]
    task = redcube.ShapeWorldTask(counts=[2], only={"color": colors}, held_out=(), words=words)
    data = redcube.generate(task, out=tmp_path / "data", images=100).data
    result = redcube.train(data, out=tmp_path / "run", model="graph", steps=40)
    assert redcube.evaluate(result.run, data=data, split="train").accuracy > 0.95
    assert redcube.Run(result.run).manifest["supervision"] == ["answers"]
