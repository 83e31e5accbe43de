// Leads with an npm elector that also watches its Lease, and writes for as long as it does.

import console from "node:console";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import { URL } from "node:url";

import election from "@codedependant/kubernetes-leader-election";
import { ApiException, CoreV1Api, KubeConfig } from "@kubernetes/client-node";

const [namespace, name] = process.argv.slice(2);
const config = new KubeConfig();
config.loadFromFile(process.env.KUBECONFIG);

async function lead() {
  console.log("started leading");
  const api = config.makeApiClient(CoreV1Api);
  const body = { metadata: { generateName: "written-" } };
  for (let i = 0; i < 1000; i++) {
    try {
      await api.createNamespacedConfigMap({ namespace, body });
    } catch (error) {
      if (error instanceof ApiException) console.log(`refused with ${error.code}`);
      else console.error(error.message);
    }
    await sleep(300);
  }
}

// Without this variable the constructor makes no client, and the elector leads with no election.
// It only checks that the variable is set, and connects as KUBECONFIG says.
process.env.KUBERNETES_SERVICE_HOST = new URL(config.getCurrentCluster().server).hostname;
const elector = new election.Elector({
  namespace,
  lease_name: name,
  identity: "client",
  // It takes 5 s to watch again after an outage, and renews only after an event.
  lease_duration_sec: 15,
  // Counted from 2 s after the watch reports the last renewal.
  renew_interval_ms: 1000,
  auto_close: false,
  log: { child: () => ({ debug() {}, error: (error) => console.error(String(error)) }) },
});
delete process.env.KUBERNETES_SERVICE_HOST;

// The elector can announce one term more than once.
elector.once(election.EVENTS.LEADERSHIP_ACQUIRED, lead);
elector.once(election.EVENTS.LEADERSHIP_LOST, () => {
  console.log("stopped leading");
  process.exit(1);
});
console.log("campaigning");
await elector.start();

// On its own the elector makes three attempts, and tries again only when the Lease is deleted.
for (;;) {
  await sleep(1000);
  if (elector.current_leader) break;
  const lease = await elector.getLease().catch(() => undefined);
  if (!lease || (lease.spec.holderIdentity && !elector.leaseExpired(lease))) continue;
  // It handles each watch event 2 s late, and takes any that names another holder as a loss, even
  // one from before its claim.
  await sleep(3000);
  if (!elector.current_leader) await elector.tryToBecomeLeader();
}
