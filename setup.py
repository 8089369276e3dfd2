"""Finds every package, so that no new one can be left out of the wheel. All else is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

TOP_LEVEL = ("deployments", "flows", "tasks")

packages = set(find_namespace_packages("src", include=["buslake", "buslake.*"]))
for folder in TOP_LEVEL:
    packages.add(f"buslake.{folder}")
    packages.update(f"buslake.{folder}.{name}" for name in find_namespace_packages(folder))

setup(packages=sorted(packages))
