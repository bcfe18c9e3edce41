"""Body-weight SUV from a PET series' tags, by the QIBA's vendor-neutral rules."""

import math
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.valuerep import DA, DT, TM

from ibunet.errors import IbunetError
from ibunet.volumes.dicom.headers import Frame, tag_name
from ibunet.volumes.volume import Array


class _PrivateTag(NamedTuple):
    """A private element. Its block within `group` is the one that `creator` has reserved."""

    manufacturer: str
    creator: str
    group: int
    offset: int


_PHILIPS_SUV = _PrivateTag("PHILIPS", "Philips PET Private Group", 0x7053, 0x00)
_PHILIPS_ACTIVITY = _PHILIPS_SUV._replace(offset=0x09)
_DECAY_TIMES = (
    _PrivateTag("GE", "GEMS_PETD_01", 0x0009, 0x0D),
    _PrivateTag("SIEMENS", "SIEMENS MED PT", 0x0071, 0x22),
)
_FIRST_BLOCK = 0x10
_DAY = 86400
_EARLY_SECONDS = 300  # a dynamic scan starts just before the injection
_MOST_HALF_LIVES = 8


def suv_factors(frames: Sequence[Frame]) -> Array:
    """For each slice, what turns its rescaled values into g/ml."""
    times = [_moment(frame, "Acquisition") for frame in frames]
    began = min(filter(None, times), default=None)
    return np.array([_factor(frame, began) for frame in frames])


def _refusal(keyword: str, state: str = "is missing or not above zero") -> IbunetError:
    return IbunetError(
        f"The SUV cannot be computed: {tag_name(keyword)} {state}.",
        "Correct that tag, or export the series again without removing it.",
    )


def _positive(source: Frame | Dataset, keyword: str) -> float:
    value = float(source.get(keyword) or 0)
    if not 0 < value < math.inf:
        raise _refusal(keyword)
    return value


def _get_private_value(frame: Frame, tag: _PrivateTag) -> str:
    """Return the element's value as text, or an empty string if it is absent."""
    dataset = frame.dataset
    creators = {
        element.tag.element: _decode_text(element.value).casefold()
        for element in dataset[(tag.group, _FIRST_BLOCK) : (tag.group, 0x100)]
    }
    block = next((b for b, creator in creators.items() if creator == tag.creator.casefold()), None)
    # Anonymisers remove creators and keep the elements, which vendors write to the first block.
    if block is None and not creators.get(_FIRST_BLOCK) and _made_by(frame, tag.manufacturer):
        block = _FIRST_BLOCK
    return _decode_text(frame.get(tag.group << 16 | block << 8 | tag.offset)) if block else ""


def _decode_text(value: Any) -> str:
    """Return a value as text. An element without a known VR is parsed as bytes."""
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value or "")).strip("\0 ")


def _made_by(frame: Frame, maker: str) -> bool:
    return str(frame.get("Manufacturer", "")).upper().startswith(maker)


def _factor(frame: Frame, began: datetime | None) -> float:
    if "ATTN" not in frame.get("CorrectedImage", "ATTN"):
        raise _refusal("CorrectedImage", "says that attenuation is not corrected")
    units, scale = frame.get("Units"), 1.0
    if units == "GML" and frame.get("SUVType", "BW") == "BW":
        return 1.0
    if units in ("GML", "CM2ML"):
        return _weight_kg(frame) / _body_size(frame, "BSA" if units == "CM2ML" else None)
    if units == "CNTS":
        if factor := float(_get_private_value(frame, _PHILIPS_SUV) or 0):
            return factor
        scale = float(_get_private_value(frame, _PHILIPS_ACTIVITY) or 0)
    if units not in ("BQML", "CNTS") or not scale:
        raise _refusal("Units", f"is {units or 'missing'}, which gives no activity")
    return scale * 1000 * _weight_kg(frame) / _decayed_dose(frame, began)


def _weight_kg(frame: Frame) -> float:
    weight = _positive(frame, "PatientWeight")
    return weight / 1000 if weight >= 1000 else weight  # typed in grams


def _body_size(frame: Frame, kind: str | None) -> float:
    """What another kind of SUV has in place of the weight: kg, or thousands of cm²."""
    kind, kg, size = (
        kind or frame.get("SUVType"),
        _weight_kg(frame),
        _positive(frame, "PatientSize"),
    )
    cm = size if size > 3 else size * 100
    if kind == "BSA":  # Du Bois
        return 0.07184 * cm**0.725 * kg**0.425
    square, bmi = (kg / cm) ** 2, kg / (cm / 100) ** 2
    male_and_female = {
        "LBM": (1.1 * kg - 120 * square, 1.07 * kg - 148 * square),
        "LBMJAMES128": (1.1 * kg - 128 * square, 1.07 * kg - 148 * square),
        "LBMJANMA": (9270 * kg / (6680 + 216 * bmi), 9270 * kg / (8780 + 244 * bmi)),
        "IBW": (48 + 1.06 * (cm - 152), 45.5 + 0.91 * (cm - 152)),
    }
    if kind not in male_and_female:
        raise _refusal("SUVType", f"is {kind}, which is unknown")
    male, female = male_and_female[kind]
    by_sex = {"M": male, "F": female, "O": (male + female) / 2}
    if (sex := frame.get("PatientSex")) not in by_sex:
        raise _refusal("PatientSex", "is missing")
    if by_sex[sex] <= 0:
        raise _refusal("PatientSize", f"is too small for {kind}")
    return by_sex[sex]


def _get_drug(frame: Frame) -> Dataset:
    return frame.get("RadiopharmaceuticalInformationSequence", [Dataset()])[0]


def _decayed_dose(frame: Frame, began: datetime | None) -> float:
    """In Bq, at the moment that the slice's activity refers to."""
    drug = _get_drug(frame)
    dose = _positive(drug, "RadionuclideTotalDose")
    if 1e4 <= dose < 1e6:
        raise _refusal("RadionuclideTotalDose", f"is {dose:g}, which is neither Bq nor MBq")
    dose *= 1e6 if dose < 1e4 else 1
    correction = frame.get("DecayCorrection")
    if correction == "ADMIN":
        return dose
    half_life = _positive(drug, "RadionuclideHalfLife")
    if correction == "START":
        moment = _scan_start(frame, began, half_life)
    elif correction == "NONE":
        moment = _acquired(frame) + _mean_delay(frame, half_life)
    else:
        raise _refusal("DecayCorrection", f"is {correction or 'missing'}")
    return dose * 2 ** (-_since_injection(frame, moment, half_life) / half_life)


def _scan_start(frame: Frame, began: datetime | None, half_life: float) -> datetime:
    for tag in _DECAY_TIMES:
        if stated := _get_private_value(frame, tag):
            return _parse_local_time(stated, frame)
    series = _moment(frame, "Series")
    if series and (began is None or series <= began + timedelta(seconds=1)):
        return series
    # Processing has overwritten the series' time, so count back from this slice's.
    if (offset := frame.get("FrameReferenceTime")) is None:
        raise _refusal("FrameReferenceTime", "is missing, and the series' time is not the scan's")
    start = _acquired(frame) - timedelta(milliseconds=float(offset))
    return start if _made_by(frame, "GE") else start + _mean_delay(frame, half_life)


def _mean_delay(frame: Frame, half_life: float) -> timedelta:
    """From a frame's start until the activity equals its mean over the frame."""
    rate = math.log(2) / half_life
    decay = rate * _positive(frame, "ActualFrameDuration") / 1000
    return timedelta(seconds=math.log(decay / -math.expm1(-decay)) / rate)


def _since_injection(frame: Frame, moment: datetime, half_life: float) -> float:
    """Anonymisers shift dates unevenly, so a short-lived nuclide may go by the clock alone."""
    drug = _get_drug(frame)
    longest, keyword = _MOST_HALF_LIVES * half_life, "RadiopharmaceuticalStartDateTime"
    if len(stated := str(drug.get(keyword) or "")) > len("YYYYMMDD"):
        seconds = (moment - _parse_local_time(stated, frame)).total_seconds()
        if -_EARLY_SECONDS <= seconds <= longest:
            return seconds
    elif longest > _DAY:
        raise _refusal(keyword, "is missing, and this nuclide lasts for days")
    elif clock := drug.get(keyword := "RadiopharmaceuticalStartTime"):
        seconds = (moment - _at(moment.date(), clock)).total_seconds()
    else:
        raise _refusal(keyword, "is missing")
    seconds = (seconds + _EARLY_SECONDS) % _DAY - _EARLY_SECONDS
    if not seconds <= longest <= _DAY:
        raise _refusal(keyword, f"is after the scan, or over {_MOST_HALF_LIVES} half-lives before")
    return seconds


def _acquired(frame: Frame) -> datetime:
    if (moment := _moment(frame, "Acquisition")) is None:
        raise _refusal("AcquisitionTime", "is missing")
    return moment


def _moment(frame: Frame, prefix: str) -> datetime | None:
    days = [frame.get(f"{name}Date") for name in (prefix, "Series", "Acquisition", "Study")]
    day = DA(str(next(filter(None, days), "19000101")))
    return _at(day, clock) if (clock := frame.get(f"{prefix}Time")) else None


def _at(day: date, clock: Any) -> datetime:
    return datetime.combine(day, TM(str(clock).replace(":", "")))


def _parse_local_time(value: str, frame: Frame) -> datetime:
    """Return a DT value as a naive time in the zone of the frame's DA and TM values."""
    moment = DT(value)
    naive = datetime.combine(moment.date(), moment.time())
    offset = moment.utcoffset()
    return naive if offset is None else naive - offset + _get_utc_offset(frame, offset)


def _get_utc_offset(frame: Frame, stated_offset: timedelta) -> timedelta:
    """Return the UTC offset of DA and TM values, for a DT value with `stated_offset`."""
    if zone := str(frame.get("TimezoneOffsetFromUTC", "")).strip():
        return datetime.strptime(zone, "%z").utcoffset() or timedelta()
    # An event that is stored both as DT and as TM gives the offset.
    for source, event in ((frame, "Acquisition"), (_get_drug(frame), "RadiopharmaceuticalStart")):
        moment, clock = DT(str(source.get(f"{event}DateTime") or "")), source.get(f"{event}Time")
        if moment and clock and moment.tzinfo:
            utc = datetime.combine(moment.date(), moment.timetz()).astimezone(UTC)
            seconds = (_at(utc.date(), clock) - utc.replace(tzinfo=None)).total_seconds()
            own_seconds = (moment.utcoffset() or timedelta()).total_seconds()
            # A clock gives the offset only up to whole days, and zones differ by quarter hours.
            difference = (seconds - own_seconds + _DAY / 2) % _DAY - _DAY / 2
            return timedelta(seconds=own_seconds + round(difference / 900) * 900)
    if not stated_offset:
        state = "is missing, and a date-time is in UTC while the series' times are local"
        raise _refusal("TimezoneOffsetFromUTC", state)
    return stated_offset
