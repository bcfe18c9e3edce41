"""The optional parts, and how to install one that is missing."""

from importlib.util import find_spec

from ibunet.errors import IbunetError

EXTRAS = {  # what each is for, and the modules that it brings
    "dicom": ("DICOM", ("pydicom", "highdicom", "imagecodecs")),
    "itk": ("NRRD or MetaImage", ("SimpleITK",)),
    "corruptions": ("A study with corruptions", ("torchio",)),
    "onnx": ("Exporting", ("onnx", "onnxscript", "onnxruntime")),
}


def require_extra(name: str) -> None:
    """Refuse, with the command that mends it, unless an extra is installed."""
    purpose, modules = EXTRAS[name]
    if not all(map(find_spec, modules)):
        found = f"{purpose} needs a part of ibunet that is not installed."
        raise IbunetError(found, f'Add it with: pip install "ibunet[{name}]"')
