import pytest


@pytest.fixture
def install_backends(tmp_path, monkeypatch):
    """Installs a package's metadata, with these entry points, in a folder on sys.path. Returns the folder."""
    site = tmp_path / "site"

    def install(package="plugin", **backends):
        metadata = site / f"{package}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        lines = ["[xbench.backends]", *(f"{name} = {target}" for name, target in backends.items())]
        (metadata / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(site)
        return site

    return install
