from tests.fleet.conftest import fleet, redis  # noqa: F401 - fixtures
from tests.state.conftest import pushback  # noqa: F401 - a fixture
