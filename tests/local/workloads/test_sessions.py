"""Which libraries a session imports ahead of its runs."""

import os

import notebook_slurm as ns
from tests.training import said


def test_a_session_leaves_a_library_that_starts_the_driver_to_its_runs(library_that_starts_the_driver):
    def look():
        import eager
        import patient

        return os.getpid() == eager.STARTED_IN, os.getpid() == patient.LOADED_IN

    with ns.session(preload="patient,eager") as session:
        assert ns.submit(look).result() == (True, False)
        assert said(session, "importing eager starts the GPU's driver")
