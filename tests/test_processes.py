"""Fork, exit and death, each in a process of its own."""

import subprocess
import sys

import pytest

from tests.support import is_running, run_script, wait_until, write_script


def test_forked_child_reads_on_the_cpu(tmp_path, device):
    done = run_script(
        tmp_path,
        """
        device = sys.argv[1]
        x, ids = torch.randn(200_000, 64), torch.randint(200_000, (300_000,))
        store = fs.FeatureStore()
        views = [store.add("x", x).to(device), fs.UnifiedTensor(x, device)]
        expected, mask = x[ids].numpy(), torch.arange(len(x)) % 2 == 0
        for u in views:
            u[ids], u.gather(ids), u.gather(ids.to(device), non_blocking=True)
        if os.fork() == 0:
            signal.alarm(100)
            for u in views:
                assert (u[ids].numpy() == expected).all()
                assert (u[mask].numpy() == x.numpy()[::2]).all()
                assert (u[:, ::2].numpy() == x.numpy()[:, ::2]).all()
                if device != "cpu":
                    try:
                        u.gather(ids)
                    except RuntimeError as error:
                        print("refused" if "spawn" in str(error) else error)
            store["t"] = x.t()
            views[0][:] = 1.0
            store.close()
            del u, views
            sys.exit(0)  # runs every finaliser
        assert os.wait()[1] == 0
        assert (views[0].gather(ids) == 1).all()
        x[5] = 7
        assert (views[1].gather([5]) == 7).all()
        """,
        device,
        env={"PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )
    assert done.stderr == ""
    assert done.stdout.split() == ["refused"] * (2 if device.type == "cuda" else 0)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_read_one_copy(tmp_path, method):
    run_script(
        tmp_path,
        """
        class Batches(torch.utils.data.Dataset):
            def __init__(self, store):
                self.store = store
            def __len__(self):
                return 4
            def __getitem__(self, index):
                self.store["seen"][index] = 1
                return self.store["x"][torch.arange(index, 40_000, 4)]

        if __name__ == "__main__":
            store, x = fs.FeatureStore(), torch.randn(40_000, 32)
            store.add("x", x).gather(torch.arange(40_000))
            store.empty("seen", 4)
            loader = torch.utils.data.DataLoader(
                Batches(store), None, num_workers=2, multiprocessing_context=sys.argv[1]
            )
            assert [torch.equal(rows, x[i::4]) for i, rows in enumerate(loader)] == [True] * 4
            assert store["seen"][:].all()
        """,
        method,
    )


def test_exit_with_an_open_store_is_silent(tmp_path, device):
    done = run_script(
        tmp_path,
        """
        store = fs.FeatureStore()
        u = store.add("x", torch.randn(100_000, 64)).to(sys.argv[1])
        ids = torch.arange(100_000, device=u.device)
        kept = u.host, u.gather(ids), u.gather(ids, non_blocking=True)
        mapped = u.as_cuda() if u.device.type == "cuda" else None
        """,
        device,
    )
    assert done.stderr == ""


def test_workers_read_on_after_the_maker_is_killed(tmp_path, device):
    script = write_script(
        tmp_path,
        """
        def read(store, device, maker):
            store["x"].to(device).gather([0])
            print(os.getpid(), flush=True)
            while os.getppid() == maker:
                time.sleep(0.02)
            print(int(store["x"].to(device).gather([999])), flush=True)

        if __name__ == "__main__":
            store = fs.FeatureStore()
            store["x"] = torch.arange(1000)
            args = (store, sys.argv[1], os.getpid())
            torch.multiprocessing.get_context("spawn").Process(target=read, args=args).start()
            time.sleep(200)
        """,
    )
    with subprocess.Popen([sys.executable, script, str(device)], stdout=subprocess.PIPE) as maker:
        try:
            reader = int(maker.stdout.readline())
        finally:
            maker.kill()
        assert int(maker.stdout.readline()) == 999
    wait_until(lambda: not is_running(reader))
