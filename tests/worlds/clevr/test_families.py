import json

import pytest

from redcube.utils.errors import RedcubeError
from redcube.worlds.clevr.families import FAMILIES, TEMPLATE_OFFSETS, release_index


def matches_template(template, nodes, node_index):
    """Return whether the CLEVR program rooted at `nodes[node_index]` matches `template`."""

    def get_function_name(node_index):
        return nodes[node_index].get("function") or nodes[node_index]["type"]

    if template.op == "describe":
        filter_attributes = []
        while get_function_name(node_index).startswith("filter_"):
            filter_attributes.append(get_function_name(node_index).removeprefix("filter_"))
            node_index = nodes[node_index]["inputs"][0]
        if template.excluded_attribute in filter_attributes or (
            template.attribute and filter_attributes != [template.attribute]
        ):
            return False
        return matches_template(template.inputs[0], nodes, node_index)
    return get_function_name(node_index) == "_".join(
        filter(None, (template.op, template.attribute))
    ) and all(
        matches_template(child, nodes, index)
        for child, index in zip(template.inputs, nodes[node_index]["inputs"], strict=True)
    )


@pytest.mark.parametrize("split", ["train", "val"])
def test_real_programs_match_their_family_template(real_clevr, split):
    path = real_clevr / "questions" / f"CLEVR_{split}_questions.json"
    seen_families = set()
    for entry in json.loads(path.read_text())["questions"]:
        index = entry["question_family_index"]
        if "template_filename" in entry:
            index = release_index(entry["template_filename"], index)
        assert matches_template(FAMILIES[index], entry["program"], -1), entry["question"]
        seen_families.add(index)
    assert seen_families >= set(range(1, 90))


def test_family_count_and_template_offset():
    assert len(FAMILIES) == 90
    assert TEMPLATE_OFFSETS["same_relate.json"] == 36


@pytest.mark.parametrize(
    ("filename", "index", "message"),
    [("four_hop.json", 0, "Unknown template"), ("one_hop.json", 6, "between 0 and 5")],
)
def test_release_index_rejects_unknown_file_or_index(filename, index, message):
    with pytest.raises(RedcubeError, match=message):
        release_index(filename, index)
