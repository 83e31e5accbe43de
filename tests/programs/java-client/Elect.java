import io.kubernetes.client.extended.leaderelection.LeaderElectionConfig;
import io.kubernetes.client.extended.leaderelection.LeaderElector;
import io.kubernetes.client.extended.leaderelection.resourcelock.LeaseLock;
import io.kubernetes.client.openapi.ApiClient;
import io.kubernetes.client.openapi.ApiException;
import io.kubernetes.client.openapi.apis.CoreV1Api;
import io.kubernetes.client.openapi.models.V1ConfigMap;
import io.kubernetes.client.openapi.models.V1ObjectMeta;
import io.kubernetes.client.util.Config;
import java.io.IOException;
import java.time.Duration;

/** Leads with the official Java client's Lease election, and writes for as long as it does. */
public final class Elect {
  private Elect() {}

  public static void main(String[] args) throws IOException {
    String namespace = args[0];
    ApiClient client = Config.fromConfig(System.getenv("KUBECONFIG"));
    // Retries would hide a rejection.
    client.setHttpClient(
        client.getHttpClient().newBuilder().retryOnConnectionFailure(false).build());
    LeaderElectionConfig config = new LeaderElectionConfig();
    config.setLock(new LeaseLock(namespace, args[1], "client", client));
    config.setLeaseDuration(Duration.ofSeconds(8));
    config.setRenewDeadline(Duration.ofSeconds(6));
    config.setRetryPeriod(Duration.ofSeconds(1));
    System.out.println("campaigning");
    new LeaderElector(config, System.err::println)
        .run(
            () -> lead(new CoreV1Api(client), namespace),
            () -> {
              System.out.println("stopped leading");
              System.exit(1);
            });
  }

  private static void lead(CoreV1Api api, String namespace) {
    System.out.println("started leading");
    V1ConfigMap map = new V1ConfigMap().metadata(new V1ObjectMeta().generateName("written-"));
    for (int i = 0; i < 1000; i++) {
      try {
        Thread.sleep(300);
        api.createNamespacedConfigMap(namespace, map).execute();
      } catch (ApiException error) {
        System.out.println("refused with " + error.getCode());
      } catch (InterruptedException interrupted) {
        return;
      }
    }
  }
}
