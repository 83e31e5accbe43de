"""Leads with the official client's Lease election, and writes for as long as it does."""

import os
import socket
import ssl
import sys
import time
from urllib.parse import urlsplit

from kubernetes import client, config
from kubernetes.leaderelection import electionconfig, leaderelection
from kubernetes.leaderelection.resourcelock.leaselock import LeaseLock
from urllib3.exceptions import HTTPError

namespace, name = sys.argv[1:]
config.load_kube_config(os.environ["KUBECONFIG"])

# What Python 3.13 and later check by default.
settings = client.Configuration.get_default_copy()
strict = ssl.create_default_context(cafile=settings.ssl_ca_cert)
strict.verify_flags |= ssl.VERIFY_X509_STRICT
server = urlsplit(settings.host)
for host in ("localhost", "127.0.0.1", "::1"):
    connection = socket.create_connection((server.hostname, server.port))
    strict.wrap_socket(connection, server_hostname=host).close()


def lead():
    print("started leading", flush=True)
    for _ in range(1000):
        try:
            body = {"metadata": {"generateName": "written-"}}
            client.CoreV1Api().create_namespaced_config_map(namespace, body)
        except client.ApiException as error:
            print("refused with", error.status, flush=True)
        except HTTPError as error:
            print(error, flush=True)
        time.sleep(0.3)


print("campaigning", flush=True)
lock = LeaseLock(name, namespace, "client")
timings = {"lease_duration": 8, "renew_deadline": 6, "retry_period": 1}
election = electionconfig.Config(lock, **timings, onstarted_leading=lead, onstopped_leading=None)
leaderelection.LeaderElection(election).run()
print("stopped leading", flush=True)
# The thread that writes is still running. An orderly exit of the interpreter can crash beside it.
os._exit(1)
