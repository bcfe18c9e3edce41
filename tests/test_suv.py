import nibabel as nib
import numpy as np
import pytest
from dicoms import item, write_series
from helpers import PUBLIC, needs_public_data

from ibunet import IbunetError, read_volume

STORED = np.full((4, 4, 3), 1000)
F18, GA68, ZR89 = 6586.2, 4062.6, 282276.0
DRUG = {
    "RadionuclideTotalDose": 350e6,
    "RadionuclideHalfLife": F18,
    "RadiopharmaceuticalStartTime": "100000",
}
TAGS = {
    "Units": "BQML",
    "DecayCorrection": "START",
    "PatientWeight": 70,
    "PatientSize": 1.75,
    "SeriesDate": "20190312",
    "SeriesTime": "110000",
    "AcquisitionDate": "20190312",
    "AcquisitionTime": "110000",
    "ActualFrameDuration": 120_000,
}
UNDECAYED = 1000 * 70_000 / 350e6
HOUR = 2 ** (3600 / F18)
IN_UTC = {"RadiopharmaceuticalStartDateTime": "20190312090000+0000"}
MIDNIGHT = {"SeriesTime": "003000", "AcquisitionTime": "003000"}


def suv(folder, edit=None, **changes):
    own = {name: changes.pop(name) for name in list(changes) if name.startswith("Radio")}
    drug = {"RadiopharmaceuticalInformationSequence": [item(**DRUG | own)]}
    write_series(folder, STORED, modality="PT", edit=edit, **TAGS | drug | changes)
    return read_volume(folder).voxels[0, 0]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, UNDECAYED * HOUR),
        ({"DecayCorrection": "ADMIN"}, UNDECAYED),
        ({"DecayCorrection": "NONE"}, UNDECAYED * 2 ** (3660 / F18)),
        ({"RadionuclideHalfLife": GA68}, UNDECAYED * 2 ** (3600 / GA68)),
        ({"RadionuclideTotalDose": 350, "PatientWeight": 70_000}, UNDECAYED * HOUR),
        (MIDNIGHT | {"RadiopharmaceuticalStartTime": "233000"}, UNDECAYED * HOUR),
        (MIDNIGHT | {"RadiopharmaceuticalStartDateTime": "20190311233000"}, UNDECAYED * HOUR),
        # An anonymiser shifted one date and not the other.
        ({"RadiopharmaceuticalStartDateTime": "20190313100000.00+0100"}, UNDECAYED * HOUR),
        # The injection is in UTC; the zone comes from its tag, or else from the local start time.
        (
            IN_UTC | {"TimezoneOffsetFromUTC": "+0100", "RadiopharmaceuticalStartTime": ""},
            UNDECAYED * HOUR,
        ),
        (IN_UTC, UNDECAYED * HOUR),
        (
            {
                "RadiopharmaceuticalStartDateTime": "20190311233000-0930",
                "TimezoneOffsetFromUTC": "+0100",
            },
            UNDECAYED * HOUR,
        ),
        ({"RadiopharmaceuticalStartDateTime": "20190311100000"}, UNDECAYED * HOUR),
        ({"RadiopharmaceuticalStartTime": "110010"}, UNDECAYED * 2 ** (-10 / F18)),
        (
            {"RadionuclideHalfLife": ZR89, "RadiopharmaceuticalStartDateTime": "20190308110000"},
            UNDECAYED * 2 ** (4 * 86400 / ZR89),
        ),
        (
            {"SeriesTime": "150000", "AcquisitionTime": "110400", "FrameReferenceTime": 300_000},
            UNDECAYED * HOUR,
        ),
        ({"Units": "GML", "PatientWeight": None}, 1000),
        ({"Units": "GML", "SUVType": "LBMJAMES128", "PatientSex": "F"}, 1000 * 70 / 51.22),
        ({"Units": "GML", "SUVType": "LBM"}, 1000 * 70 / 57.8),
        ({"Units": "GML", "SUVType": "LBMJANMA"}, 1000 * 70 / 55.857),
        ({"Units": "GML", "SUVType": "IBW"}, 1000 * 70 / 72.38),
        ({"Units": "CM2ML", "PatientSize": 175}, 1000 * 70_000 / 18_481),
    ],
)
def test_conventions(tmp_path, changes, expected):
    assert suv(tmp_path, **changes) == pytest.approx([expected] * 3, rel=1e-4)


def test_a_slope_for_each_slice(tmp_path):
    found = suv(tmp_path, lambda dataset, index: dataset.update({"RescaleSlope": index + 0.5}))
    assert found == pytest.approx(UNDECAYED * HOUR * np.array([0.5, 1.5, 2.5]))


@pytest.mark.parametrize(
    ("changes", "tag", "value", "expected"),
    [
        ({"Manufacturer": "GE", "SeriesTime": "150000"}, 0x0009100D, "20190312110000", HOUR),
        ({"Manufacturer": "SIEMENS", "SeriesTime": "104000"}, 0x00711022, "20190312110000", HOUR),
        ({"Manufacturer": "Other"}, 0x00711022, "20190312120000", HOUR),
        ({"Manufacturer": "Philips", "Units": "CNTS"}, 0x70531000, "0.0002", 1),
        ({"Manufacturer": "Philips", "Units": "CNTS"}, 0x70531009, "2.00", 2 * HOUR),
    ],
)
def test_vendors_tags(tmp_path, changes, tag, value, expected):
    found = suv(tmp_path, lambda dataset, _: dataset.add_new(tag, "UN", value.encode()), **changes)
    assert found == pytest.approx([UNDECAYED * expected] * 3)


@pytest.mark.parametrize(
    ("changes", "tag"),
    [
        ({"PatientWeight": None}, r"PatientWeight \(0010,1030\)"),
        ({"PatientWeight": 0}, "PatientWeight"),
        ({"RadionuclideTotalDose": None}, "RadionuclideTotalDose"),
        ({"RadionuclideTotalDose": 350e3}, "RadionuclideTotalDose.*neither"),
        ({"RadionuclideHalfLife": None}, "RadionuclideHalfLife"),
        ({"RadiopharmaceuticalStartTime": None}, "RadiopharmaceuticalStartTime.*missing"),
        ({"RadiopharmaceuticalStartTime": "120000"}, "RadiopharmaceuticalStartTime.*after"),
        ({"RadionuclideHalfLife": ZR89}, "RadiopharmaceuticalStartDateTime"),
        ({"SeriesTime": "150000"}, "FrameReferenceTime"),
        ({"DecayCorrection": None}, "DecayCorrection"),
        ({"Units": "CNTS"}, "Units.*CNTS"),
        ({"Units": "PROPCNTS"}, "Units"),
        ({"CorrectedImage": ["DECY", "NORM"]}, "CorrectedImage"),
        ({"Units": "GML", "SUVType": "IBW", "PatientSex": ""}, "PatientSex"),
        ({"Units": "CM2ML", "PatientSize": None}, "PatientSize"),
    ],
)
def test_a_refusal_names_the_tag(tmp_path, changes, tag):
    with pytest.raises(IbunetError, match=f"The SUV cannot be computed: {tag}"):
        suv(tmp_path, **changes)


@needs_public_data
def test_the_phantoms():
    phantoms = sorted(PUBLIC.glob("suv-phantoms/DRO_?_?"))
    assert len(phantoms) == 14
    for phantom in phantoms:
        scan = read_volume(phantom / "PT")
        mask = nib.load(phantom / "mask/DRO_mask.nii.gz")
        assert np.allclose(mask.affine, scan.affine)
        drawn = read_volume(phantom / "RS", like=scan).voxels
        for inside in (mask.get_fdata() > 0, drawn > 0):
            found = np.percentile(scan.voxels[inside], [0, 50, 100])
            # One stores 0.05, 0.26 and 1.05 per body surface, which no factor makes 0.2, 1 and 4.
            coarse = phantom.name == "DRO_2_3"
            within = {"abs": 0.01 * 70_000 / 18_481} if coarse else {"rel": 0.01}
            assert found == pytest.approx([0.2, 1, 4], **within), phantom.name


def test_an_injection_in_utc_needs_the_zone_of_the_other_times(tmp_path):
    with pytest.raises(IbunetError, match="TimezoneOffsetFromUTC"):
        suv(tmp_path, **IN_UTC, RadiopharmaceuticalStartTime="")


@pytest.mark.parametrize(("creator", "hours"), [("GEMS_PETD_01", 0.5), ("UNRELATED", 1)])
def test_private_tags_are_found_through_their_creator(tmp_path, creator, hours):
    def add_blocks(dataset, _):
        dataset.private_block(0x0009, "GEMS_IDEN_01", create=True).add_new(
            0x0D, "DT", "20190312104500"
        )
        dataset.private_block(0x0009, creator, create=True).add_new(
            0x0D, "DT", "20190312093000+0000"
        )

    values = suv(
        tmp_path, add_blocks, Manufacturer="GE MEDICAL SYSTEMS", TimezoneOffsetFromUTC="+0100"
    )
    assert values == pytest.approx([UNDECAYED * HOUR**hours] * 3, rel=1e-4)
