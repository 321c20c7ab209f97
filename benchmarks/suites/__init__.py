from benchmarks.suites import dispatch, hard, jobs, peers, ragged, shapes

SUITES = {
    "shapes": shapes.SUITE,
    "peers": peers.SUITE,
    "hard": hard.SUITE,
    "jobs": jobs.SUITE,
    "ragged": ragged.SUITE,
    "dispatch": dispatch.SUITE,
}
