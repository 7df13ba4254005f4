"""Makes an editable installation copy the `data-files` of pyproject.toml, which has all other settings."""

from setuptools import Distribution, setup


class WithDataFiles(Distribution):
    has_data = Distribution.has_data_files  # An editable build asks under this name, which setuptools lacks.


setup(distclass=WithDataFiles)
