"""Class levels and groups, inferred from paths in the layouts of public datasets."""

import hashlib
import itertools
import random
import re
import shlex
import string
import uuid
import zipfile
from dataclasses import replace

import pytest

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.examples import Example
from biacnet_jax.data.grouping import group_by_path
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.data.sources import load_examples
from biacnet_jax.data.sources.class_directories import label_by_directory

CLASSES = ("benign", "malignant")


def compute_digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def generate_examples(template, subject_count=24, view_count=3, **settings):
    """Fills in `template` for each view of each subject. Also returns each path's subject.

    Without `{label}/` in the template, the labels are assigned directly, as by a table.
    """
    subjects, labels = {}, {}
    for subject, view in itertools.product(range(subject_count), range(view_count)):
        rng, label = random.Random(subject), CLASSES[subject % 2]
        path = template.format(
            label=label,
            label_index=subject % 2,
            other_label=CLASSES[view % 2],
            subject=subject + 1,
            class_serial=subject // 2 * view_count + view + 1,
            serial=subject * view_count + view + 1,
            sparse=rng.randrange(10**6, 10**7),
            name="".join(rng.choices(string.ascii_lowercase, k=6)),
            hash=compute_digest(subject),
            code=compute_digest(subject).upper(),
            uuid=uuid.UUID(compute_digest(subject)[:32]),
            image_hash=compute_digest(subject, view),
            view=view + 1,
            side=("left", "right")[view % 2],
            letter="LRM"[view % 3],
            month=(subject + view) % 12 + 1,
            letter_index=view // 2,
            augmentation=("", "rot90_", "elastic_original_")[view % 3],
            site=subject // 2 % 2 + 1,
        )
        subjects[path + ".png"], labels[path + ".png"] = subject, label
    files = [FileEntry(path, "", bytes) for path in sorted(subjects)]
    if "label}/" in template:
        return label_by_directory(files, DataConfig(**settings)), subjects
    return [Example(file, labels[file.path], file.path) for file in files], subjects


def get_partition(groups):
    members = {}
    for path, group in groups.items():
        members.setdefault(group, set()).add(path)
    return set(map(frozenset, members.values()))


def infer_partition(examples, **settings):
    grouped, _ = group_by_path(examples, DataConfig(**settings))
    return get_partition({example.path: example.group for example in grouped})


@pytest.mark.parametrize(
    "template",
    [
        # Directories
        "{label}/{sparse}/{view}",
        "{label}/P{subject:02}/{image_hash}",
        "{label}/{subject}/img{serial}",
        "{label}/case_{subject}/series{view}/IM{view}",
        "{label}/SOB/SOB_X_14-{sparse}/{view}00X/{serial}",
        "{label}/{uuid}/{view}",
        "{label}/{sparse}_{side}/{view}",
        "{label}/images/{hash:.8}/tile_{view}",
        "{sparse}/{other_label}/x{view}_y1",
        "patient{subject}/{label}/{view}",
        "site{site}/{label}/{sparse}/{view}",
        "train/patient{subject:05}/study{view}/view1_frontal",
        "{name}/{view}",
        "p{site}/p{site}{sparse}/s{serial}/1",
        "{sparse}/1-{view:03}",
        # Names
        "{label}/person{subject}_bacteria_{serial}",
        "{other_label}/person{subject}_{view}",
        "{label}/video{subject}_frame{view:04}",
        "{label}/frame{view:04}_video{subject}",
        "{label}/slice{view}_patient{subject}",
        "{label}/slice_{view}_{sparse}",
        "{label}/sub-{subject:02}_ses-{view}_T1w",
        "{label}/{sparse}{letter}",
        "{label}/{subject}{letter}",
        "{label}/{label}-{sparse}-{view}",
        "{other_label}/{other_label}-{sparse}-{view}",
        "{label}/IM-{subject:04}-{view:04}",
        "{label}/OAS1_{subject:04}_MR1_mpr-1_{view}",
        "{label}/ADNI_00{site}_S_{subject:04}_MR_{view}",
        "{label}/TCGA-A{site}-{code:.4}-01Z-00-DX1_{view}",
        "{label}/C{subject}P61ThinF_IMG_20150918_cell_{view}",
        "{label}/{hash:.16}_{serial}",
        "{label}/{hash:.6}_{view}",
        "{label}/{uuid}_{view:08}",
        "{label}/{label_index}_{subject}_{view}",
        "{label}/IMG_{subject} ({view})",
        "{label}/aug_{subject}_{view}",
        "{label}/{name}_jpg.rf.{image_hash:.32}",
        "{label}/scan{subject}_png.rf.{image_hash:.32}",
        "{label}/patient{subject}_{view}_png.rf.{image_hash:.32}",
        "{label}/{subject}_{view}_png.rf.{image_hash:.32}",
        "{label}/p{subject}s{view}",
        "{label}/Пациент{subject}_{view}",
        "{label}/{side}/{subject}",
        "{subject}_{side}",
        "{side}_{subject}",
        "{subject:08}_{view:03}",
        "{serial}_{sparse}",
        "{serial}_case{subject}",
        "images_00{site}/images/{subject:08}_{view:03}",
        "{name}_{view}",
        "{name}{view}",
        "{image_hash:.8}_{sparse}",
        # A date or an accession number comes first.
        "{label}/2022070{view}_P{subject:03}",
        "{label}/2022-0{view}-1{site}_{sparse}_1",
        "{label}/201{view}/{sparse}_1",
        "{label}/201{view}/{month:02}/{sparse}/1",
        "{label}/{subject}{site}000{letter_index}_{sparse}_{view}",
        # Augmented copies
        "{label}/{augmentation}ISIC_{subject:07}",
    ],
)
def test_each_subject_is_one_group(template):
    examples, subjects = generate_examples(template, subject_count=48)
    assert {example.label for example in examples} == set(CLASSES)
    assert infer_partition(examples) == get_partition(subjects)


@pytest.mark.parametrize(
    "template",
    [
        "{label}/ISIC_{serial:07}",
        "{label}/{label}-{class_serial}",
        "{label}/img_{class_serial:03}",
        "{label}/{class_serial}",
        "{label}/{label} ({class_serial})",
        "{label}/case{class_serial}",
        "{label}/tile{class_serial}",
        "{label}/images/{image_hash:.12}",
        "{label}/{image_hash:.6}",
        "{label}/part{view}/{serial}",
        "{label}/{serial}_224x224",
        "{label}/1.2.840.113619.2.{site}.{view}.{serial}",
        "{label}/Tr-{label:.2}_{class_serial:04}",
        "{label_index}_{class_serial}",
        "{class_serial}_{label_index}",
        "{label}{class_serial}",
        "site{site}_{serial}",
        "lesion_{serial:07}",
        "study2020_{serial}",
        "batch_{view}/{serial}",
    ],
)
def test_serial_numbers_yield_no_groups(template):
    examples, _ = generate_examples(template)
    assert group_by_path(examples, DataConfig()) == (examples, "")


def test_single_copy_does_not_merge_serial_numbers_across_classes():
    examples, _ = generate_examples("{label}/img_{class_serial}", subject_count=48)
    copy = FileEntry("benign/img_3 - Copy.png", "", bytes)
    groups = infer_partition([*examples, Example(copy, "benign", copy.path)])
    assert [x for x in groups if len(x) > 1] == [{"benign/img_3.png", copy.path}]


def test_lettered_slides_are_groups():
    paths = [f"slide{letter}_{x}_{y}.png" for letter in "ABCD" for x in "12345" for y in "12345"]
    examples = [Example(FileEntry(path, "", bytes), CLASSES[path[7] > "3"], path) for path in paths]
    assert infer_partition(examples) == get_partition({path: path[5] for path in paths})


def test_each_name_family_has_its_own_rule():
    templates = ("{label}/person{subject}_virus_{view}", "{label}/NORMAL2-IM-{sparse}-{view}")
    examples, expected = generate_examples("{label}/ISIC_{serial}")[0], set()
    expected |= {frozenset([example.path]) for example in examples}
    for template in (*templates, "{label}/IM-{subject:04}-{view}", "{label}/S{subject}/{view}"):
        family, subjects = generate_examples(template)
        examples += family
        expected |= get_partition(subjects)
    assert infer_partition(examples) == expected


@pytest.mark.parametrize(
    ("template", "subject_count"),
    [("{label}/{subject}_{serial}", 4), ("{label}/{name}_{view}", 8), ("{name}/{view}", 8)],
)
def test_ambiguous_name_error_lists_both_patterns(template, subject_count):
    examples, subjects = generate_examples(template, subject_count, view_count=20)
    with pytest.raises(UserError, match="two plausible") as error:
        infer_partition(examples)
    settings = re.findall(r"--set (.*)", str(error.value))
    grouping, no_grouping = (shlex.split(x)[0].partition("=")[2] for x in settings)
    assert infer_partition(examples, group_pattern=grouping) == get_partition(subjects)
    assert len(infer_partition(examples, group_pattern=no_grouping)) == len(examples)
    assert len(infer_partition(examples, split_by="image")) == len(examples)


@pytest.mark.parametrize(
    ("template", "subject_count", "second_level_count"),
    [
        ("{name}/{label}/{view}", 8, 2),
        ("{label}/{name}/{view}", 8, 8),
        ("{subject}/{label}/1", 4, 2),
    ],
)
def test_ambiguous_class_level_error_lists_both_levels(template, subject_count, second_level_count):
    with pytest.raises(UserError, match=rf"(?s)level=1: .*level=2: {second_level_count} classes"):
        generate_examples(template, subject_count)
    examples, _ = generate_examples(template, subject_count, class_level=2)
    assert len({example.label for example in examples}) == second_level_count


def test_patient_directories_are_rejected_as_classes():
    files = [FileEntry(f"patient{index}/1.png", "", bytes) for index in range(5)]
    with pytest.raises(UserError, match="name patients, not classes"):
        label_by_directory(files, DataConfig())


def test_group_pattern_overrides_inference():
    examples, _ = generate_examples("{label}/{subject}_{view}")
    assert len(infer_partition(examples, group_pattern=r"_(\d)")) == 3
    assert len(infer_partition(examples, group_pattern="")) == len(examples)
    for pattern, message in (
        ("(", "not a regular"),
        ("x", "parentheses"),
        ("(q)", "captures nothing"),
    ):
        with pytest.raises(UserError, match=rf"data\.group_pattern.*{message}"):
            infer_partition(examples, group_pattern=pattern)


def test_paths_merge_table_groups_without_chaining_them():
    examples, subjects = generate_examples("{sparse}_{side}_{view}", 48, view_count=4)
    by_eye = [replace(x, group=x.path.rpartition("_")[0]) for x in examples]
    assert infer_partition(by_eye) == get_partition(subjects)

    examples, subjects = generate_examples("{sparse}_{side}_{view}", 12, view_count=4)
    by_eye = [replace(x, group=x.path.rpartition("_")[0]) for x in examples]
    assert infer_partition(by_eye) == get_partition(subjects)

    tiles, subjects = generate_examples("{view}_{serial}", view_count=30)
    by_patient = [replace(x, group=f"P{subjects[x.path]}") for x in tiles]
    assert infer_partition(by_patient) == get_partition(subjects)


def test_real_datasets_yield_known_groups(real_data_directory):
    def infer_shared_groups(examples):
        return [x for x in infer_partition(examples) if len(x) > 1]

    videos = infer_shared_groups(
        load_examples(DataConfig(path=real_data_directory / "kvasir/kvasir-dataset.zip"))
    )
    assert (len(videos), sum(map(len, videos))) == (5, 115)
    assert {path.split("/")[0] for video in videos for path in video} == {"ulcerative-colitis"}

    with zipfile.ZipFile(real_data_directory / "knee-oa.zip") as archive:
        merged = [
            FileEntry(x.partition("/")[2], "", bytes) for x in archive.namelist() if "jpg" in x
        ]
    patients = infer_shared_groups(label_by_directory(merged, DataConfig()))
    assert len(patients) == 4130
    assert all(len({path[2:9] for path in pair}) == 1 and len(pair) == 2 for pair in patients)

    isic = load_examples(DataConfig(dataset="isic2018", path=real_data_directory / "isic2018"))
    assert (
        len(isic) == 10_015 and infer_shared_groups([replace(x, group=x.path) for x in isic]) == []
    )
