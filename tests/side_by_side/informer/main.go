// Command informer watches a namespace's ConfigMaps in protobuf, with client-go 0.32. It prints
// "listed" after each list, and the name of each ConfigMap that it learns of.
//
// Usage: informer KUBECONFIG NAMESPACE
package main

import (
	"fmt"
	"log"
	"os"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

func protobufClient(kubeconfig string) (*rest.RESTClient, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, err
	}
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config.APIPath = "/api"
	config.GroupVersion = &corev1.SchemeGroupVersion
	config.ContentType = runtime.ContentTypeProtobuf
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	return rest.RESTClientFor(config)
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: informer KUBECONFIG NAMESPACE")
	}
	client, err := protobufClient(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	source := cache.NewListWatchFromClient(client, "configmaps", os.Args[2], fields.Everything())
	list := source.ListFunc
	source.ListFunc = func(options metav1.ListOptions) (runtime.Object, error) {
		defer fmt.Println("listed")
		return list(options)
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: source,
		ObjectType:    &corev1.ConfigMap{},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc: func(object any) { fmt.Println(object.(*corev1.ConfigMap).Name) },
		},
	})
	informer.Run(wait.NeverStop)
}
