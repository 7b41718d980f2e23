"""A spreadsheet's last row often sums the others, and names no model."""

from steplab.compat.expected.file import ExpectedFile


def test_in_a_model_list(cli):
    listed = cli.write("list.csv", "resnet18;16\r\nalexnet;4\r\nTotal;20\r\n")
    names = [model["name"] for model in cli.json("models", "--models", listed)["models"]]
    assert names == ["resnet18", "alexnet"]


def test_in_an_expected_accuracy_file(tmp_path):
    path = tmp_path / "expected.csv"
    path.write_text("name,accuracy,graph_breaks\nresnet18,pass,3\nmean,pass,4\nTotal,,7\n")
    assert list(ExpectedFile(path).models) == ["resnet18", "mean"]
