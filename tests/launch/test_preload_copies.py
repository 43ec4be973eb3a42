"""With `preload` and `sync`, a copy of the code serves several runs. None may notice."""

import os


def experiment(project, **keys):
    project.write("heavy.py", "import os; IMPORTER = os.readlink('/proc/self')")
    usual = {"cluster": {"local": 1}, "preload": ["heavy"], "sync": True, "reuse": False}
    project.experiment(**usual | keys)


def printed(project, *flags):
    return [project.log(run["id"]).read_text() for run in project.run("--json", *flags).runs]


def test_an_edit_that_keeps_size_and_time_is_not_passed_on(project):
    project.write("config", "lr 1\n")
    edit = "echo lr 2 >new; touch -r config new; cp -p new config; rm new"
    experiment(project, sweep={"n": [1, 2]}, run="cat config; : {{ n }}; " + edit)
    assert printed(project) == ["lr 1\n"] * 2


def test_a_once_step_runs_again_if_what_it_made_is_gone(project):
    before = [{"run": "echo made >part", "once": True}]
    experiment(project, before=before, sweep={"n": [1, 2]}, run="cat part && rm part # {{ n }}")
    assert printed(project) == ["made\n"] * 2


def test_the_copy_that_a_once_step_installed_stays(project, tmp_path_factory):
    """As with `pip install -e .`, which need not write beside the code."""
    site = tmp_path_factory.mktemp("site")
    project.write("module", "code\n")
    before = [{"run": f'ln -sfn "$PWD" {site}/editable', "once": True}]
    experiment(project, before=before, run=f"cat {site}/editable/module")
    assert printed(project) + printed(project) == ["code\n"] * 2


def test_a_copy_that_changed_while_it_waited_is_not_used(project, tmp_path_factory):
    """Copies share a large file. Run 2 edits it when run 1 has left its copy, and before run 3."""
    project.write("data", b"0" * (2 << 20))
    script = """
        touch $3/up-$1
        case $1 in
        1) until [ -e $3/up-2 ]; do sleep 0.05; done;;
        2) until grep -qs '"status": "ok"' $2/runs/*/run.json; do sleep 0.05; done; echo >>data;;
        3) wc -c <data;;
        esac
    """
    project.write("job.sh", script)
    experiment(
        project,
        cluster={"local": 2},
        parallel=True,
        nodes="{{ 1 + n // 3 }}",
        sweep={"n": [1, 2, 3]},
        run=f"sh job.sh {{{{ n }}}} {project.out} {tmp_path_factory.mktemp('marks')}",
    )
    assert int(printed(project)[2]) == 2 << 20


def test_a_link_in_the_code_does_not_keep_runs_from_sharing_an_import(project):
    project.write("job.py", "import heavy; print(heavy.IMPORTER)")
    os.symlink("job.py", project.folder / "link.py")
    experiment(project, sweep={"n": [1, 2]}, run="python job.py {{ n }}")
    assert len(set(printed(project))) == 1
