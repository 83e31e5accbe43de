import io.fabric8.kubernetes.api.model.ConfigMap;
import io.fabric8.kubernetes.api.model.ConfigMapBuilder;
import io.fabric8.kubernetes.client.KubernetesClient;
import io.fabric8.kubernetes.client.KubernetesClientBuilder;
import io.fabric8.kubernetes.client.KubernetesClientException;
import io.fabric8.kubernetes.client.Watcher;
import io.fabric8.kubernetes.client.WatcherException;
import io.fabric8.kubernetes.client.extended.leaderelection.LeaderCallbacks;
import io.fabric8.kubernetes.client.extended.leaderelection.LeaderElectionConfigBuilder;
import io.fabric8.kubernetes.client.extended.leaderelection.resourcelock.LeaseLock;
import java.time.Duration;

/** Watches, leads with fabric8's Lease election, and writes for as long as it does. */
public final class Elect {
  private Elect() {}

  public static void main(String[] args) {
    String namespace = args[0];
    // Retries would hide a rejection.
    KubernetesClient client =
        new KubernetesClientBuilder()
            .editOrNewConfig()
            .withRequestRetryBackoffLimit(0)
            .endConfig()
            .build();
    var maps = client.configMaps().inNamespace(namespace);
    maps.withResourceVersion(maps.list().getMetadata().getResourceVersion()).watch(new Printer());
    System.out.println("campaigning");
    LeaderCallbacks callbacks =
        new LeaderCallbacks(
            () -> new Thread(() -> lead(client, namespace)).start(),
            () -> {
              System.out.println("stopped leading");
              System.exit(1);
            },
            leader -> {});
    client
        .leaderElector()
        .withConfig(
            new LeaderElectionConfigBuilder()
                .withName(args[1])
                .withLock(new LeaseLock(namespace, args[1], "client"))
                .withLeaseDuration(Duration.ofSeconds(8))
                .withRenewDeadline(Duration.ofSeconds(6))
                .withRetryPeriod(Duration.ofSeconds(1))
                .withLeaderCallbacks(callbacks)
                .build())
        .build()
        .run();
  }

  private static void lead(KubernetesClient client, String namespace) {
    System.out.println("started leading");
    ConfigMap map =
        new ConfigMapBuilder().withNewMetadata().withGenerateName("written-").endMetadata().build();
    for (int i = 0; i < 1000; i++) {
      try {
        Thread.sleep(300);
        client.configMaps().inNamespace(namespace).resource(map).create();
      } catch (KubernetesClientException error) {
        System.out.println("refused with " + error.getCode());
      } catch (InterruptedException interrupted) {
        return;
      }
    }
  }

  private static final class Printer implements Watcher<ConfigMap> {
    @Override
    public void eventReceived(Action action, ConfigMap map) {
      System.out.println("saw " + map.getMetadata().getName());
    }

    @Override
    public void onClose(WatcherException cause) {
      cause.printStackTrace();
    }
  }
}
