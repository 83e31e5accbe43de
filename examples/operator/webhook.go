package main

import (
	"context"
	"crypto/tls"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

// The name of the webhook's Service, and of the Secret with its certificate.
const webhookName = "operator-webhook"

// newWebhookServer makes a server that every replica runs, whether it leads or not.
func newWebhookServer(ctx context.Context, c client.Client, namespace, host string) (webhook.Server, error) {
	certificate, err := sharedCertificate(ctx, c, namespace)
	if err != nil {
		return nil, err
	}
	useCertificate := func(config *tls.Config) {
		config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &certificate, nil }
	}
	server := webhook.NewServer(webhook.Options{TLSOpts: []func(*tls.Config){useCertificate}})
	server.Register("/review", &admission.Webhook{Handler: &reviewer{c, namespace, host}})
	return server, nil
}

// sharedCertificate stores a new certificate in a Secret, unless another replica was first.
func sharedCertificate(ctx context.Context, c client.Client, namespace string) (tls.Certificate, error) {
	certPEM, keyPEM, err := cert.GenerateSelfSignedCertKey(webhookName+"."+namespace+".svc", nil, nil)
	if err != nil {
		return tls.Certificate{}, err
	}
	secret := &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: webhookName},
		Data:       map[string][]byte{corev1.TLSCertKey: certPEM, corev1.TLSPrivateKeyKey: keyPEM},
	}
	err = c.Create(ctx, secret)
	if apierrors.IsAlreadyExists(err) {
		err = c.Get(ctx, client.ObjectKeyFromObject(secret), secret)
	}
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
}

// reviewer admits an object once it has recorded that in a ConfigMap named after the object.
type reviewer struct {
	client    client.Client
	namespace string
	host      string
}

func (r *reviewer) Handle(ctx context.Context, request admission.Request) admission.Response {
	record := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: r.namespace, Name: "reviewed-" + request.Name},
		Data:       map[string]string{"by": r.host},
	}
	if err := r.client.Create(ctx, record); err != nil {
		return admission.Denied(err.Error())
	}
	return admission.Allowed("")
}
