from benchmarks.suites import calls, dispatch, hard, jobs, peers, ragged, real, shapes

SUITES = {
    "shapes": shapes.SUITE,
    "peers": peers.SUITE,
    "hard": hard.SUITE,
    "jobs": jobs.SUITE,
    "real": real.SUITE,
    "ragged": ragged.SUITE,
    "calls": calls.SUITE,
    "dispatch": dispatch.SUITE,
}
