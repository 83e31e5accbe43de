// Leads with client-go's lock on both a ConfigMap and a Lease, and writes for as long as it does.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

func main() {
	kubeconfig := os.Getenv("KUBECONFIG")
	if len(os.Args) != 3 || kubeconfig == "" {
		log.Fatal("usage: KUBECONFIG=FILE configmapsleases NAMESPACE LEASE")
	}
	namespace, name := os.Args[1], os.Args[2]
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		log.Fatal(err)
	}
	// The lock's ConfigMap and the writes together exceed the default rate limit.
	config.QPS = -1
	client := kubernetes.NewForConfigOrDie(config)
	lock, err := resourcelock.New(resourcelock.ConfigMapsLeasesResourceLock, namespace, name,
		client.CoreV1(), client.CoordinationV1(), resourcelock.ResourceLockConfig{Identity: "client"})
	if err != nil {
		log.Fatal(err)
	}

	fmt.Println("campaigning")
	leaderelection.RunOrDie(context.Background(), leaderelection.LeaderElectionConfig{
		Lock:          lock,
		LeaseDuration: 8 * time.Second,
		RenewDeadline: 6 * time.Second,
		RetryPeriod:   time.Second,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(ctx context.Context) {
				lead(ctx, client.CoreV1().RESTClient(), namespace)
			},
			OnStoppedLeading: func() {
				fmt.Println("stopped leading")
				os.Exit(1)
			},
		},
	})
}

func lead(ctx context.Context, core rest.Interface, namespace string) {
	fmt.Println("started leading")
	body := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "written-"}}
	for range 1000 {
		// Retries would hide a rejection.
		request := core.Post().Namespace(namespace).Resource("configmaps").Body(body).MaxRetries(0)
		var refusal *apierrors.StatusError
		if err := request.Do(ctx).Error(); errors.As(err, &refusal) {
			fmt.Println("refused with", refusal.Status().Code)
		} else if err != nil {
			log.Print(err)
		}
		time.Sleep(300 * time.Millisecond)
	}
}
