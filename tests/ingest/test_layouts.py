from collections import defaultdict

import pytest

from fpfactory.core.errors import FactoryError
from fpfactory.ingest.filename_layouts import read_directory_listing
from fpfactory.ingest.path_template import read_template_listing

# Each layout: its files, grouped by subject and then by finger; the files to exclude, or None if the layout is
# ambiguous; and the dpi values in the file names.
LAYOUTS = {
    "SD302": (
        [
            [
                [
                    "images/challengers/C/roll/png/00002307_C_roll_04.png",
                    "images/baseline/U/500/roll/png/00002307_U_500_roll_04.png",
                    "images/baseline/R/500/slap-segmented/png/00002307_R_500_slap_04.png",
                    "images/auxiliary/flat/M/500/plain/png/00002307_M_500_plain_04.png",
                ],
                ["images/baseline/V/1000/roll/png/00002307_V_1000_roll_01.png"],
            ],
            [["images/challengers/C/roll/png/00002308_C_roll_04.png"]],
        ],
        [
            "images/baseline/U/1000/roll/png/00002307_U_1000_roll_04.png",
            "images/baseline/R/500/slap/png/00002307_R_500_slap_13.png",
        ],
        {None, 500, 1000},
    ),
    "SD300": (
        [
            [
                ["a/500/png/plain/00001000_plain_500_11.png", "a/500/png/roll/00001000_roll_500_01.png"],
                ["a/500/png/plain/00001000_plain_500_12.png", "a/500/png/roll/00001000_roll_500_06.png"],
            ]
        ],
        ["a/500/png/plain/00001000_plain_500_14.png", "b/1000/png/roll/00001000_roll_1000_01.png"],
        {500},
    ),
    "FVC": (
        [[["Dbs/Db1_a/1_1.tif", "Dbs/Db1_a/1_2.TIF"]], [["Dbs/Db1_a/2_1.tif"]], [["Dbs/DB2_A/1_1.tif"]]],
        ["Dbs/readme.txt", "Dbs/cover.png"],
        {None},
    ),
    "one FVC set": ([[["101_1.tif", "101_2.tif"]], [["102_1.tif"]]], [], {None}),
    "SOCOFing": (
        [
            [["Real/1__M_Left_index_finger.BMP"], ["Real/1__M_Right_index_finger.BMP"]],
            [["Real/2__F_Left_thumb_finger.BMP"]],
        ],
        ["Altered/Altered-Easy/1__M_Left_index_finger_CR.BMP", "Altered/Altered-Hard/1__M_Left_index_finger_Zcut.BMP"],
        {None},
    ),
    "CASIA": (
        [
            [["000/L/000_L0_0.bmp", "000/L/000_L0_1.bmp"], ["000/L/000_L1_0.bmp"], ["000/R/000_R0_0.bmp"]],
            [["001/L/001_L0_0.bmp"]],
        ],
        [],
        {512},
    ),
    "FPGAN-Control": (
        [
            [["ID_0000000/ID_0000000_im000_instance0000000.png", "ID_0000000/ID_0000000_im001_instance0000001.png"]],
            [["ID_0000001/ID_0000001_im000_instance0000002.png"]],
        ],
        [],
        {None},
    ),
    "MINEX": ([[["a001_02.png", "b001_02.png"], ["a001_03.png"]], [["a002_02.png"]]], [], {None}),
    "Neurotechnology": ([[["012_3_1.tif", "012_3_2.tif"], ["012_4_1.tif"]], [["013_3_1.tif"]]], [], {None}),
    "SD4": ([[["figs_0/f0001_01.png", "figs_0/s0001_01.png"]], [["figs_1/f0002_01.png"]]], [], {None}),
    "hands": (
        [[["ann/left/index/a.png", "ann/left/index/b.png"], ["ann/right/index/a.png"]], [["bob/left/index/a.png"]]],
        [],
        {None},
    ),
    "hands and numbers": ([[["ann/L/1/a.png"], ["ann/R/1/a.png"], ["ann/R/2/a.png"]], [["bob/L/1/a.png"]]], [], {None}),
    "hands above people": (
        [[["Left/ann/a.png", "Left/ann/b.png"], ["Right/ann/a.png"]], [["Left/bob/a.png"]]],
        [],
        {None},
    ),
    "positions above people": ([[["thumb/ann/a.png"], ["index/ann/a.png"]], [["index/bob/a.png"]]], [], {None}),
    "person and finger in one name": (
        [[["ann_left_index/a.png"], ["ann_right_index/a.png"]], [["bob_left_index/a.png"]]],
        [],
        {None},
    ),
    "person and number in one name": ([[["007_1/a.png"], ["007_2/a.png"]], [["008_1/a.png"]]], [], {None}),
    "a directory for each person": (
        [[["p12/012_3_1.tif", "p12/012_3_2.tif"], ["p12/012_4_1.tif"]], [["p13/013_3_1.tif"]]],
        [],
        {None},
    ),
    "batches of numbered files": (
        [[["batch1/1_1.png", "batch1/1_2.png"]], [["batch1/2_1.png"]], [["batch2/3_1.png"]]],
        [],
        {None},
    ),
    "splits above people": (
        [[["train/ann/a.png", "train/ann/b.png"]], [["train/bob/a.png"]], [["test/cy/a.png"]]],
        [],
        {None},
    ),
    "db inside a surname": (
        [[["goldberg/1_1.png", "goldberg/1_2.png"]], [["smith/1_1.png", "smith/1_2.png"]]],
        [],
        {None},
    ),
    "other formats": ([[["ann/a.jp2", "ann/b.WEBP", "ann/c.gif"]], [["bob/a.ppm"]]], ["bob/b.eps"], {None}),
    "finger directories": ([[["all/ann/x.png", "all/ann/y.jpg"]], [["all/bob/x.png"]]], ["stray.png"], {None}),
    "subject and finger directories": (
        [[["ann/l/1.png", "ann/l/2.png"], ["ann/r/1.png"]], [["bob/l/1.png"]]],
        [],
        {None},
    ),
    "finger directories of dated scans": (
        [[["ann/20240101_1200.png", "ann/20240102_1200.png"]], [["bob/20240101_1201.png", "bob/20240103_0900.png"]]],
        [],
        {None},
    ),
    "finger directories of sessions": (
        [[["f1/1_1.png", "f1/1_2.png", "f1/2_1.png"]], [["f2/1_1.png", "f2/1_2.png", "f2/2_1.png"]]],
        None,
        None,
    ),
}
SYSTEM_FILES = [".DS_Store", "x/Thumbs.db", "__MACOSX/101_1.tif", "._101_1.tif", "desktop.ini"]


def create_empty_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_recognised_without_a_flag(tmp_path, layout):
    subjects, expected_exclusions, expected_dpis = LAYOUTS[layout]
    image_files = [file for subject in subjects for finger in subject for file in finger]
    create_empty_files(tmp_path, image_files + (expected_exclusions or []) + SYSTEM_FILES)
    if expected_exclusions is None:
        with pytest.raises(FactoryError, match="ambiguous"):
            read_directory_listing(tmp_path)
        return
    listing = read_directory_listing(tmp_path)
    files_by_subject = defaultdict(lambda: defaultdict(set))
    for entry in listing.entries:
        files_by_subject[entry.subject][entry.finger].add(entry.file)
    assert {frozenset(map(frozenset, fingers.values())) for fingers in files_by_subject.values()} == {
        frozenset(map(frozenset, subject)) for subject in subjects
    }
    assert set(listing.excluded_files) == set(expected_exclusions)
    assert {entry.dpi for entry in listing.entries} == expected_dpis


def test_each_fvc_directory_is_a_sensor(tmp_path):
    listing = read_directory_listing(create_empty_files(tmp_path, ["DB1_B/101_1.tif", "Db2_b/101_1.tif"]))
    assert [entry.sensor for entry in listing.entries] == ["db1_b", "db2_b"]


def test_unlabelled_and_empty_directories_are_rejected(tmp_path):
    with pytest.raises(FactoryError, match="no PNG"):
        read_directory_listing(tmp_path)
    with pytest.raises(FactoryError, match="cannot tell the fingers"):
        read_directory_listing(create_empty_files(tmp_path, ["left.png", "right.png"]))


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        ("session1/101_1 session1/102_1 session2/101_1 session2/102_1", "may or may not be from one person"),
        ("sensor-a/1_1_1 sensor-a/1_1_2 sensor-b/1_1_3", "may or may not be from one person"),
        ("paris/1_1 paris/1_2 paris/2_1 rome/1_1 rome/1_2 rome/2_1", "may or may not be from one person"),
        ("paris/a001_02 paris/b001_02 rome/a001_02", "may or may not be from one person"),
        ("paris/001_L0_0 rome/001_L0_0", "may or may not be from one person"),
        ("x/1_1 x/1_2 x/2_1 y/3_1", "may be one finger, or hold files"),
        ("visit_1/ann visit_1/bob visit_2/ann", "sessions or sensors"),
        ("Session1/ann/a Session1/bob/a Session2/ann/a", "sessions or sensors"),
        ("ann/2026-01-05/a ann/2026-02-09/a bob/2026-01-05/a", "sessions or sensors"),
        ("ann/index/optical/a ann/index/capacitive/a bob/thumb/optical/a", "sessions or sensors"),
        ("ann/index/1/a ann/index/2/a bob/thumb/1/a", "inside a finger's folder"),
        ("paris/001/1/a paris/002/1/a rome/001/1/a", "whether paris/001 and rome/001 are the same"),
        ("ann/left_index_1 ann/left_index_2 ann/right_index_1 bob/thumb", "named as two fingers"),
        ("ann/finger1_a ann/finger2_a bob/finger1_a", "named as two fingers"),
        ("ann/a ann/again/a bob/a", "may or may not be one finger"),
        ("Ann_Lee/a ann-lee/a bob/a", "both 'Ann_Lee' and 'ann-lee'"),
        ("01/a 1/a 2/a", "both '01' and '1'"),
        ("1_1 1_2 2_1 2_2 3_1 ann/a ann/b bob/a bob/b", "4 do not"),
    ],
)
def test_ambiguous_layout_is_rejected_with_its_cause(tmp_path, names, expected_message):
    with pytest.raises(FactoryError, match=expected_message):
        read_directory_listing(create_empty_files(tmp_path, [f"{name}.png" for name in names.split()]))


@pytest.mark.parametrize(
    ("template", "path", "expected_labels"),
    [
        ("visit {}/P{subject}-{finger}", "visit 2/P7-ring.png", ("7", "ring", "", None)),
        ("{sensor}/{dpi}/{subject}_{finger}_{}.tif", "a/1000/x_03_1.TIF", ("x", "3", "a", 1000)),
        ("{}\\{subject}_{}", "deep/er_still/ann_1.png", ("ann", "1", "", None)),
        ("{subject}/{subject}_{}", "rome/4_1.png", ("rome/4", "1", "", None)),
        ("{subject}/{subject}_{finger}_{}", "ann_lee/ann_lee_2_1.png", ("ann_lee", "2", "", None)),
        ("{subject}/{finger}/{finger}_{}", "ann/left/ring_1.png", ("ann", "left/ring", "", None)),
        ("{subject:3.3}{finger:2.2}{}", "00407b.png", ("004", "7", "", None)),
        ("({finger}) {}", "(12) first.try.png", ("12", "1", "", None)),
    ],
)
def test_a_template_reads_any_names(tmp_path, template, path, expected_labels):
    listing = read_template_listing(create_empty_files(tmp_path, [path, "cover.png"]), template)
    assert [entry[1:5] for entry in listing.entries] == [expected_labels]
    assert list(listing.excluded_files) == ["cover.png"]


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ("{subjet}/{}", "no field {subjet}"),
        ("{subject/{}", "brace"),
        ("{}/{}", "needs {subject}"),
        ("{subject}{finger}", "where {subject} ends"),
        ("{subject:nonsense}", "format"),
        ("{subject}_{finger}", "such as 'ann/1_2'"),
        ("{subject}/{dpi}_{}", "dpi of ann/1_2.png as 1"),
    ],
)
def test_invalid_template_is_rejected_with_its_cause(tmp_path, template, expected_message):
    with pytest.raises(FactoryError, match=expected_message):
        read_template_listing(create_empty_files(tmp_path, ["ann/1_2.png"]), template)
