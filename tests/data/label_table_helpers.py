from biacnet_jax import DataConfig
from biacnet_jax.data.sources import load_examples


def write_files(root, images, tables=None):
    """`load_examples` decodes no image, so the images under `root/data` are empty files."""
    contents = {f"data/{name}": "" for name in images} | (tables or {})
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root / "data"


def load_columns(root, columns, images=None, **settings):
    """Loads a table of `columns` beside a file column. Row i is the example at index i."""
    images = images or [f"{index:04}.png" for index in range(len(next(iter(columns.values()))))]
    rows = [("image", *columns), *zip(images, *columns.values(), strict=True)]
    text = "\n".join(",".join(map(str, row)) for row in rows)
    data = write_files(root, images, {"labels.csv": text})
    examples = load_examples(DataConfig(path=data, labels=root / "labels.csv", **settings))
    by_path = {example.path: example for example in examples}
    return [by_path.pop(path) for path in images] + list(by_path.values())


def get_group_indices(examples):
    """Returns, for each example, the index of the first example in its group."""
    groups = [example.group for example in examples]
    return [groups.index(group) for group in groups]
