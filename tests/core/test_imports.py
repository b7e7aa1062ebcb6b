import pytest

from dreamloom import UserError
from dreamloom.core.errors import import_extra


def test_a_missing_extra_is_installed_from_the_clone_or_the_git_url():
    with pytest.raises(UserError, match="Exporting needs 'no_such_module'") as error:
        import_extra("no_such_module", "export", "Exporting")
    assert "pip install '.[export]'" in str(error.value)
    assert "pip install 'dreamloom[export] @ git+URL'" in str(error.value)
    assert "'dreamloom[export]'" not in str(error.value)  # That form would ask PyPI for the package.
