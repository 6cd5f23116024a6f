"""Pythons that were built against old headers, as conda-forge's and uv's, lack many names."""

from support.processes import python, run

PROGRAM = """
    import fcntl, mmap, os, re, resource, select, signal, sys

    RECENT = "O_TMPFILE|O_PATH|F_OFD_.*|prlimit|memfd_create|epoll|MADV_.*|pidfd_.*|eventfd|pipe2"
    for module in (fcntl, mmap, os, resource, select, signal):
        for name in filter(re.compile(RECENT).fullmatch, dir(module)):
            delattr(module, name)

    import shmreplay as sr

    def collect(collector, buffer, weights):
        collector.report(id=buffer.add(x=1), pulled=weights.pull({"w": buffer.latest()["x"]}))

    folder = sys.argv[1]
    buffer = sr.ReplayBuffer(8, {"x": sr.Field()}, directory=folder)
    weights = sr.SharedWeights({"w": [1.0]})
    with buffer, weights:
        with sr.Collectors(collect, 1, args=(buffer, weights), start_method="fork") as collectors:
            collectors.join(90)
        buffer.save(f"{folder}/saved.npz")
        print(collectors.reports(), buffer.sample(1)["x"], buffer.stats()["handles"])
    print(len(sr.ReplayBuffer.load(f"{folder}/saved.npz")), os.listdir(folder))
"""


def test_a_program_needs_none_of_them(tmp_path):
    done = run(python(PROGRAM, tmp_path))

    assert done.stdout == "[{'id': 0, 'pulled': True}] [1.] 1\n1 ['saved.npz']\n", done.stderr
