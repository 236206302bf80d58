"""The tests, in folders by what they need. Subfolders mirror the package.

unit/       no job and no kernel
local/      local jobs, kernels or servers, and no cluster
slurm/      the test cluster; slurm/sites/ has what real sites do and the plain test cluster does not
browser/    Chromium
formats/    run folders that released versions wrote
support/    the test sites, and the helpers that several test files use

`make quick` runs unit/ and formats/. conftest.py marks the tests in the other folders as slow.
"""
