"""Runs rdma-core's pyverbs suite, as Debian ships it, and prints "RESULT NAME OUTCOME" for each test.

With an interface's name as the argument, the CM tests use that interface: the
kernel's rxe does not show its own in sysfs, where they look for it.
"""
import gzip
import pathlib
import sys
import tempfile
import unittest


def unpack(to):
    to.mkdir()
    for path in pathlib.Path('/usr/share/doc/rdma-core/tests').glob('*.py*'):
        if not path.name.startswith(('test_mlx5', 'test_efa', 'test_cuda')):
            text = gzip.decompress(path.read_bytes()) if path.suffix == '.gz' else path.read_bytes()
            (to / path.name.removesuffix('.gz')).write_bytes(text)


def use_interface(name):
    from tests.base import RDMATestCase

    def addresses(self, dev, port, index):
        self.args.append([dev, port, index, *self.get_ip_mac_address(name)])
    RDMATestCase._get_ip_mac = addresses


class Result(unittest.TextTestResult):
    def report(self, test, outcome):
        print('RESULT', test.id().removeprefix('tests.'), outcome, flush=True)

    def addSuccess(self, test):
        self.report(test, 'pass')

    def addSkip(self, test, reason):
        self.report(test, 'skip: ' + reason)

    def addError(self, test, err):
        self.errors.append((test, self._exc_info_to_string(err, test)))
        self.report(test, f'fail: {err[1]!r}')

    addFailure = addError


with tempfile.TemporaryDirectory() as root:
    interface, sys.argv = sys.argv[1:], sys.argv[:1]
    unpack(pathlib.Path(root, 'tests'))
    sys.path[:0] = [root, root + '/tests']
    from args_parser import parser
    parser.parse_args()
    import tests
    if interface:
        use_interface(interface[0])
    unittest.TextTestRunner(resultclass=Result).run(unittest.defaultTestLoader.loadTestsFromModule(tests))
